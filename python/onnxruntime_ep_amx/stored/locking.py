"""One writer at a time. The kernel holds a lock, so it ends with its process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxruntime_ep_amx.messages import AmxError


@contextmanager
def locked(file: Path, *, busy: str | None = None) -> Iterator[None]:
    """Waits for its turn. With `busy` it raises that at once instead, and deletes its file."""
    from filelock import FileLock, Timeout  # A start that writes nothing is spared the import.

    try:
        holding = FileLock(file, blocking=busy is None).acquire()
    except Timeout:
        raise AmxError(busy) from None
    with holding:
        try:
            yield
        finally:
            if busy:  # filelock tries again if the file that it has locked has been deleted.
                file.unlink(missing_ok=True)
