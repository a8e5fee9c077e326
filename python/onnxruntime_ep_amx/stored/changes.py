"""Whether a file has changed, by what `stat` says of it."""

import os
import weakref
from pathlib import Path
from typing import NamedTuple


class Fingerprint(NamedTuple):
    """A program can put back a file's size and mtime after writing to it, but not its ctime.

    The device is left out, as its number may change with each mount.
    """

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


def fingerprint(file: Path | int) -> Fingerprint | None:
    """Of a path or a descriptor. None if there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Fingerprint(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class WatchedFile:
    """A file that is held open, and so outlives its name."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.opened = self.path.open("rb")
        weakref.finalize(self, self.opened.close)
        self._first = self.fingerprint()

    def fingerprint(self) -> Fingerprint:
        found = fingerprint(self.opened.fileno())
        assert found
        return found

    def read(self) -> bytes:
        # A forked process shares the file's position, so that is not used.
        return os.pread(self.opened.fileno(), self._first.size, 0)

    def has_changed(self) -> bool:
        """Whether its name now means other bytes, or none."""
        return fingerprint(self.path) != self._first

    def is_overwritten(self) -> bool:
        """Whether it was written to. Losing its name moves its ctime, and harms no mapping."""
        return self.fingerprint()._replace(ctime_ns=self._first.ctime_ns) != self._first
