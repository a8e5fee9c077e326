"""Folders that were made without being asked for, and are kept for the next time.

An entry is whole once its record is written, which names the size of each of its files. Making one
takes a lock, so that of several processes one works and the others wait.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.folder import read_json

_RECORD = "cached.json"
NOTES = ".notes"  # A folder of what is known about source files, such as their digests.


class Entry(NamedTuple):
    folder: Path
    name: str  # What it was made from.
    facts: dict[str, Any]  # Whatever its maker wants to know later.

    @property
    def size(self) -> int:
        return sum(_sizes(self.folder).values())


def cache_folder() -> Path:
    home = os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "onnxruntime-ep-amx", "models").absolute()


def cached(
    name: str,
    key: object,
    make: Callable[[Path], dict[str, Any]],
    is_current: Callable[[Entry], bool] = lambda _: True,
) -> Entry:
    """The entry for `key`. If there is no good one, `make` writes that folder and gives its facts.

    Each release has entries of its own, since it may correct what an earlier one made.
    """
    digest = hashlib.sha256(json.dumps([version("onnxruntime-ep-amx"), key]).encode()).hexdigest()
    title = re.sub(r"[^A-Za-z0-9]+", "-", Path(name).name).strip("-")[:64]
    folder = cache_folder() / f"{title}-{digest[:20]}"
    if (entry := _read(folder)) and is_current(entry):
        return entry
    try:
        with _locked(folder):
            if (entry := _read(folder)) and is_current(entry):
                return entry
            _delete(folder)
            facts = make(folder)
            folder.mkdir(exist_ok=True)
            record = {"name": name, "facts": facts, "sizes": _sizes(folder)}
            (folder / _RECORD).write_text(json.dumps(record))
    except OSError as error:
        raise RunError(f"Cannot write to the cache (XDG_CACHE_HOME moves it): {error}") from error
    return Entry(folder, name, facts)


def entries() -> list[Entry]:
    return list(filter(None, map(_read, sorted(cache_folder().glob("[!.]*")))))


def remove(folder: Path) -> None:
    """A process that has the entry open keeps running."""
    with _locked(folder):
        _delete(folder)


def clear() -> None:
    """Removes every entry, with those that are damaged or half made."""
    for lock in cache_folder().glob(".*.lock"):
        remove(lock.with_name(lock.stem.removeprefix(".")))
    shutil.rmtree(cache_folder() / NOTES, ignore_errors=True)


def _read(folder: Path) -> Entry | None:
    try:
        record = read_json(folder / _RECORD)
        whole = record["sizes"] == _sizes(folder)
        return Entry(folder, record["name"], record["facts"]) if whole else None
    except (AmxError, KeyError, OSError):
        return None


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.name != _RECORD}


def _delete(folder: Path) -> None:
    for path in (folder, *folder.parent.glob(f".{folder.name}.*-partial")):
        if path.exists():
            shutil.rmtree(path)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock's file stays: were it deleted, two processes could each lock one of that name."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
