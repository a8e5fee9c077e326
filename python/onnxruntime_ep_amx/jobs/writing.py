"""An output file that grows a window at a time, and that an interrupted job can continue."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

from onnxruntime_ep_amx.jobs.formats import Format, format_of
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.messages import AmxError, RunError, log
from onnxruntime_ep_amx.stored.folder import read_json
from onnxruntime_ep_amx.stored.locking import locked

RECORD_VERSION = 3  # Version 1 has no number.
# Where results are written again for a version, until a record of that version is saved.
_MIGRATED = {2: "migrated", 3: "migrated3"}


def output_format(path: Path) -> Format:
    if (format := format_of(path.suffix)) is None:
        raise AmxError(f"The output {path} must end in .csv, .tsv, .jsonl, .parquet or .xlsx")
    return format


@contextmanager
def open_output(path: Path, resume: bool) -> Iterator["OutputFile"]:
    """Refuses a second writer."""
    try:
        lock = _beside(path.resolve(), "lock")
        lock.parent.stat()  # The lock would make a folder whose name was mistyped.
        with locked(lock, busy=f"Another job is writing {path}"):
            yield OutputFile(path, resume)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}") from error


class OutputFile:
    """Beside the file stands a record of the job, and of how much of the file is finished.

    The record has a digest of the finished rows alone, which a pipe can match as well as a file.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self._path, self._record = path, _beside(path, "resume")
        self.format = output_format(path)
        self.growing = path if self.format.is_text else _beside(path, "scores")
        self._migrated = _beside(self.growing, _MIGRATED[RECORD_VERSION])
        self._job: dict[str, Any] = {}
        self._digest = hashlib.sha256()
        self.rows = self._size = 0
        record = read_json(self._record) if self._record.exists() else {}
        self.unfinished = record if record.get("rows") else {}
        self.version = self.unfinished.get("version", 1 if self.unfinished else RECORD_VERSION)
        if self.unfinished:
            self._check_resumable(resume)
        elif resume:
            log.warning(f"{path} has no unfinished job: starting from the first row")

    @property
    def is_from_earlier_release(self) -> bool:
        return bool(self.version != RECORD_VERSION)

    @property
    def stopped_at(self) -> int:
        return self._record.stat().st_mtime_ns

    def assume(self, defaults: dict[str, Any]) -> None:
        """What a record lacks, as it was written before there was such a choice."""
        if self.unfinished:
            self.unfinished = defaults | self.unfinished

    def begin(self, job: dict[str, Any], header: bytes, rows: Iterator[Row]) -> None:
        """Writes the header, or else takes from `rows` those that are finished."""
        self._job = job
        if not self.unfinished:
            self._migrated.unlink(missing_ok=True)
            self._save_record()  # No half-written output ever looks finished.
            self.append(header, [])
            return
        self.require(job)
        for row in islice(rows, self.unfinished["rows"]):
            self._count([row])
        self.require({"input": self._digest.hexdigest()})
        self._size = self.unfinished["bytes"]
        self.append(b"", [])

    def migrate(self, job: dict[str, Any], parts: Iterable[tuple[bytes, Sequence[Row]]]) -> None:
        """Replaces an earlier version's results with `parts`. It can be stopped at any point."""
        self._job = job
        with self._migrated.open("wb") as file:
            for data, rows in parts:
                self._size += file.write(data)
                self._count(rows)
            _sync(file)
        self._save_record()
        self._migrated.replace(self.growing)

    def require(self, job: dict[str, Any]) -> None:
        for key, value in job.items():
            if self.unfinished.get(key) != value:
                other = "other" if key == "labels" else "another"
                raise self._refusal(f"{self._path} was begun with {other} {key}")

    def append(self, data: bytes, rows: Sequence[Row]) -> None:
        with self.growing.open("ab") as file:
            file.truncate(self._size)  # A killed job may have left half a window.
            file.write(data)
            _sync(file)
        self._size += len(data)
        self._count(rows)
        self._save_record()

    def finish(self, convert: Callable[[Path, Path], None] | None) -> None:
        """`convert` makes the output from the file that has grown, if that is another."""
        if convert:
            staged = _beside(self._path, "partial")
            try:
                convert(self.growing, staged)
                with staged.open("ab") as file:
                    _sync(file)
                staged.replace(self._path)
            finally:
                staged.unlink(missing_ok=True)
        self._record.unlink()
        if convert:
            self.growing.unlink()

    def _check_resumable(self, resume: bool) -> None:
        if not resume:
            raise AmxError(
                f"{self._path} is unfinished: add --resume, or delete {self._record} to start again"
            )
        if self.version not in range(1, RECORD_VERSION + 1):
            raise self._refusal(f"{self._path} was begun by a later release of onnxruntime-ep-amx")
        if not all(isinstance(self.unfinished.get(key), int) for key in ("rows", "bytes")):
            raise self._refusal(f"{self._record} is damaged")
        if self.version in _MIGRATED:
            with suppress(FileNotFoundError):  # A migration stopped before its last step.
                _beside(self.growing, _MIGRATED[self.version]).replace(self.growing)
        if self.unfinished["bytes"] > (self.growing.stat().st_size if self.growing.exists() else 0):
            raise self._refusal(f"{self.growing} has lost finished rows")

    def _refusal(self, cause: str) -> AmxError:
        return AmxError(f"{cause}: delete {self._record} to start again")

    def _count(self, rows: Sequence[Row]) -> None:
        self.rows += len(rows)
        add_to_digest(self._digest, rows)

    def _save_record(self) -> None:
        progress = {"input": self._digest.hexdigest(), "rows": self.rows, "bytes": self._size}
        staged = _beside(self._record, "partial")
        with staged.open("wb") as file:
            file.write(json.dumps({"version": RECORD_VERSION, **self._job, **progress}).encode())
            _sync(file)
        staged.replace(self._record)


def add_to_digest(digest: "hashlib._Hash", rows: Iterable[Row]) -> None:
    for row in rows:
        digest.update((row.json or ascii(row.cells)).encode(errors="backslashreplace"))


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")
