"""What is slow to find out about a file, kept in the cache. Losing a note costs only time."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

NOTES = ".notes"


def cache_folder() -> Path:
    home = os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "onnxruntime-ep-amx", "models").absolute()


def key_digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()


def remembered(key: object, compute: Callable[[], object]) -> Any:
    if (value := read_note(key)) is None:
        write_note(key, value := compute())
    return value


def read_note(key: object) -> Any:
    """None if there is none. Its checksum exposes one that is damaged, or still being written."""
    with suppress(OSError, RuntimeError, ValueError):  # RuntimeError: the user has no home.
        checksum, text = _file(key).read_bytes().split(b" ", 1)
        if int(checksum) == zlib.crc32(text):
            return json.loads(text)
    return None


def write_note(key: object, value: object) -> None:
    text = json.dumps(value).encode()
    with suppress(OSError, RuntimeError):
        _file(key).parent.mkdir(parents=True, exist_ok=True)
        _file(key).write_bytes(b"%d %s" % (zlib.crc32(text), text))


def delete_note(key: object) -> None:
    _file(key).unlink(missing_ok=True)


def _file(key: object) -> Path:
    return cache_folder() / NOTES / key_digest(key)
