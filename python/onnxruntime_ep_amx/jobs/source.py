"""The input that a user names, and its files: one, a folder or pattern of shards, or a pipe."""

import codecs
import fnmatch
import glob
import gzip
import io
import os
import re
import shutil
import stat
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, NamedTuple, cast

from onnxruntime_ep_amx.jobs.formats import Quoting, content_suffix, format_of
from onnxruntime_ep_amx.messages import AmxError, RunError, log

STDIN = Path("-")
_NOT_READ = {".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst"}
_GZIP_MAGIC = b"\x1f\x8b"


class Source(NamedTuple):
    path: Path
    columns: list[str]  # One of texts, or two of pairs.
    lines: bool  # Whether a file of no known format holds a text a line, rather than a table.
    encoding: str
    quoting: Quoting | None = None
    header_line: int | None = None


class Shard:
    """One file of the input. A pipe can be read only once, unless it is copied first."""

    def __init__(self, path: Path) -> None:
        self.name = "standard input" if path == STDIN else str(path)
        self.suffix = content_suffix(path)
        if self.suffix in _NOT_READ:
            raise AmxError(
                f"Cannot read {self.name}: unpack it, or save it as CSV, JSON Lines or Parquet"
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


def find_shards(path: Path) -> list[Shard]:
    """In the order of their names, where `part-2` comes before `part-10`."""
    if path != STDIN and path.is_dir():
        visible = [file for file in path.iterdir() if not file.name.startswith((".", "_"))]
        files = [file for file in visible if _is_table(file)]
        files = files or [file for file in visible if content_suffix(file) == ".txt"]
        if others := sorted(file.name for file in {*visible} - {*files}):
            log.warning(f"{path}: left out of the input: {', '.join(others)}")
    elif _is_pattern(path):
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
        files = [file for file in map(Path, matches) if file.is_file()]
    else:
        return [Shard(path)]
    if not files:
        raise AmxError(f"There is no file to read in {path}")
    suffixes = sorted({format_of(suffix) or suffix[1:] for suffix in map(content_suffix, files)})
    if len(suffixes) > 1 and any(map(_is_table, files)):
        raise AmxError(
            f"{path} holds files of several formats ({', '.join(suffixes)}): choose one with a "
            f"quoted pattern, such as --input '{files[0].parent}/*{files[0].suffix}'"
        )
    return [Shard(file) for file in sorted(files, key=_natural_order)]


def refuse_overlap(input: Path, shards: list[Shard], output: Path | None) -> None:
    """A job must not write what it reads, now or when it is resumed."""
    name = output or "Standard output"
    with suppress(OSError):
        written = output.stat() if output else os.fstat(sys.stdout.fileno())
        if any(not shard.is_pipe and os.path.samestat(shard.status, written) for shard in shards):
            raise AmxError(f"{name} is the input: choose another output")
    if output and (
        output.resolve().parent == input.resolve()
        or (_is_pattern(input) and _matches(output.absolute(), input.absolute()))
    ):
        raise AmxError(f"{name} would be part of the input, {input}: choose another output")


def _matches(file: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatch.fnmatchcase(str(file), str(pattern).replace("**/", "*"))
    return file.match(str(pattern))


def _is_pattern(path: Path) -> bool:
    return bool(re.search(r"[*?[]", str(path))) and not path.exists()


def _is_table(file: Path) -> bool:
    suffix = content_suffix(file)
    return file.is_file() and (suffix == ".json" or format_of(suffix) is not None)


def _natural_order(file: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)), file
