"""The input that a user names, and its files: one, a folder or pattern of shards, or a pipe."""

import codecs
import gzip
import io
import os
import re
import shutil
import stat
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, NamedTuple, cast

from onnxruntime_ep_amx.jobs.data_sets import Partition, find_files, is_data_set, would_hold
from onnxruntime_ep_amx.jobs.formats import Quoting, content_suffix, input_format
from onnxruntime_ep_amx.messages import AmxError, RunError

STDIN = Path("-")
_NOT_READ = {".xls", ".xlsb", ".ods", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"}
_GZIP_MAGIC = b"\x1f\x8b"


class InputSpec(NamedTuple):
    path: Path
    columns: list[str]  # One of texts, or two of pairs.
    lines: bool  # Whether a file of no known format holds a text a line, rather than a table.
    encoding: str
    quoting: Quoting | None = None
    header_line: int | None = None
    sheet: str | None = None
    is_secret: bool = False  # Whether its texts must show nowhere.
    files: Sequence[Path] = ()  # Rows in place of a table's. Each has one cell: its name.


class Shard:
    """One file of the input. A pipe can be read only once, unless it is copied first."""

    def __init__(self, path: Path, partition: Partition) -> None:
        self.name = "standard input" if path == STDIN else str(path)
        self.partition, self.suffix = partition, content_suffix(path)
        self.format = input_format(self.suffix)
        if self.suffix in _NOT_READ:
            raise AmxError(
                f"Cannot read {self.name}: unpack it, or save it as CSV, Parquet or .xlsx"
            )
        self._file: Path | int = sys.stdin.fileno() if path == STDIN else path
        try:
            self.status = os.stat(self._file)  # noqa: PTH116
        except OSError as error:
            raise AmxError(f"Cannot read {self.name}: {error.strerror}") from error
        self._pipe = None if stat.S_ISREG(self.status.st_mode) else self._opened()
        is_redirected = isinstance(self._file, int) and not self._pipe
        self._start = os.lseek(sys.stdin.fileno(), 0, os.SEEK_CUR) if is_redirected else 0

    @property
    def is_pipe(self) -> bool:
        return self._pipe is not None

    def may_pipe_objects(self) -> bool:
        return bool(self._pipe and re.match(rb"\W*\{|" + _GZIP_MAGIC, self._pipe.peek()))

    def copy_pipe(self, cleanup: ExitStack) -> None:
        if self._pipe:
            try:
                copy = cleanup.enter_context(TemporaryFile(buffering=0))  # noqa: SIM115
                with open(copy.fileno(), "wb", closefd=False) as buffered:
                    shutil.copyfileobj(self._pipe, buffered)
            except OSError as error:
                raise RunError(
                    f"Cannot copy {self.name} to {gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with room for it"
                ) from error
            self._pipe.close()
            self._file, self._pipe = copy.fileno(), None

    def open(self, cleanup: ExitStack) -> IO[bytes]:
        file = cleanup.enter_context(self._pipe or self._opened())
        if not self._pipe:
            file.seek(self._start)
        is_gzip = file.peek().startswith(_GZIP_MAGIC)
        return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file

    def open_text(self, cleanup: ExitStack, encoding: str, newline: str | None = "") -> IO[str]:
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            return io.TextIOWrapper(self.open(cleanup), codec, newline=newline)
        except LookupError:
            raise AmxError(f"There is no encoding named {encoding!r}") from None

    def _opened(self) -> io.BufferedReader:
        return open(self._file, "rb", closefd=isinstance(self._file, Path))


class _FileList(Shard):
    """Stands for a spec's `files`, and is never opened."""

    def __init__(self) -> None:
        self.name, self.partition, self.suffix = "the list of files", {}, ""
        self.format = self._pipe = None


def find_shards(spec: InputSpec) -> list[Shard]:
    if spec.files:
        return [_FileList()]
    if (path := spec.path) == STDIN or not is_data_set(path):
        return [Shard(path, {})]
    return [Shard(file, partition) for file, partition in find_files(path).items()]


def refuse_overlap(spec: InputSpec, shards: list[Shard], output: Path | None) -> None:
    """A job must not write what it reads, now or when it is resumed."""
    if spec.files:
        return
    input, name = spec.path, output or "Standard output"
    with suppress(OSError):
        written = output.stat() if output else os.fstat(sys.stdout.fileno())
        if any(not shard.is_pipe and os.path.samestat(shard.status, written) for shard in shards):
            raise AmxError(f"{name} is the input: choose another output")
    if output and would_hold(input, output):
        raise AmxError(f"{name} would be part of the input, {input}: choose another output")
