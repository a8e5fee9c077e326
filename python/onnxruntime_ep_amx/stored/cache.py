"""Folders that were made without being asked for, and are kept for the next time.

An entry is whole while its files have the digests that its record names. Making one takes a lock,
so that of several processes one works and the others wait.
"""

import functools
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, RunError, log
from onnxruntime_ep_amx.stored import locking
from onnxruntime_ep_amx.stored.checksums import digest, forget_digest
from onnxruntime_ep_amx.stored.folder import read_json
from onnxruntime_ep_amx.stored.notes import NOTES as NOTES
from onnxruntime_ep_amx.stored.notes import cache_folder as cache_folder
from onnxruntime_ep_amx.stored.notes import key_digest
from onnxruntime_ep_amx.stored.validation import parse

_RECORD = "cached.json"


@dataclass(frozen=True)
class Entry:
    folder: Path
    name: str  # What it was made from.
    facts: dict[str, Any]  # Whatever its maker wants to know later.
    release: str = ""  # That made it. The records of 0.2.0 have none of these three.
    graph_version: int = 0
    digests: dict[str, str] = field(default_factory=dict)

    @property
    def has_older_graph(self) -> bool:
        """It runs, and one that is made today would run faster."""
        return self.graph_version < _native.GRAPH_VERSION

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir())

    def is_usable(self) -> bool:
        """Each release has entries of its own, since it may correct what an earlier one made."""
        is_known = self.release == _release() and self.graph_version <= _native.GRAPH_VERSION
        return is_known and self.is_whole()

    def is_whole(self) -> bool:
        try:
            return all(digest(self.folder / name) == each for name, each in self.digests.items())
        except OSError:
            return False


def cached(
    name: str,
    key: object,
    make: Callable[[Path], dict[str, Any]],
    is_current: Callable[[Entry], bool] = lambda _: True,
    is_superseded: Callable[[Entry], bool] = lambda _: False,
) -> Entry:
    """The entry for `key`. If there is no good one, `make` writes that folder and gives its facts.

    A new entry takes the place of others of its name: those of earlier releases, those that are
    damaged, and those for which `is_superseded` holds.
    """
    folder = place_for(name, [_release(), _native.GRAPH_VERSION, key])

    def good_entry() -> Entry | None:
        entry = _read(folder)
        is_good = entry and not entry.has_older_graph and entry.is_usable() and is_current(entry)
        return entry if is_good else None

    if entry := good_entry():
        return entry
    with locked(folder):
        if entry := good_entry():
            return entry
        entry = _make(folder, name, make)
    for other in entries(name):
        if other.release == _release():
            is_dead = other.folder != folder and (is_superseded(other) or not other.is_whole())
        else:
            is_dead = _numbers(other.release) < _numbers(_release())
        if is_dead:
            with suppress(RunError):  # It may be another user's.
                remove(other.folder)
    return entry


def entries(name: str | None = None) -> list[Entry]:
    """Those of every release, whole or not."""
    folders = cache_folder().glob("[!.]*" if name is None else f"{_title(name)}-*")
    found = filter(None, map(_read, sorted(folders)))
    return [entry for entry in found if name in (None, entry.name)]


def place_for(name: str, key: object) -> Path:
    return cache_folder() / f"{_title(name)}-{key_digest(key)[:20]}"


def remove(folder: Path) -> None:
    """A process that has the entry open keeps running."""
    with locked(folder):
        _delete(folder)


def clear() -> None:
    """Removes every entry, with those that are damaged or half made."""
    for lock in cache_folder().glob(".*.lock"):
        remove(lock.with_name(lock.stem.removeprefix(".")))
    shutil.rmtree(cache_folder() / NOTES, ignore_errors=True)


@contextmanager
def locked(place: Path) -> Iterator[None]:
    """The lock's file stays, and tells `clear` of an entry that has no record."""
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with locking.locked(place.with_name(f".{place.name}.lock")):
            yield
    except OSError as error:
        raise RunError(f"Cannot write to the cache (XDG_CACHE_HOME moves it): {error}") from error


def _make(folder: Path, name: str, make: Callable[[Path], dict[str, Any]]) -> Entry:
    if (old := _read(folder)) and not old.is_whole():
        log.warning(f"The cache's copy of {name} is damaged, and is made again")
    _delete(folder)
    try:
        facts = make(folder)
        folder.mkdir(exist_ok=True)
        digests = {file.name: digest(file) for file in sorted(folder.iterdir())}
        made_by = {"release": _release(), "graph_version": _native.GRAPH_VERSION}
        record: dict[str, Any] = {"name": name, "facts": facts, "digests": digests, **made_by}
        (folder / _RECORD).write_text(json.dumps(record))
    except BaseException:
        _delete(folder)  # A disk that this has filled is given back its space.
        raise
    return Entry(folder, **record)


def _read(folder: Path) -> Entry | None:
    try:
        return parse(Entry, read_json(folder / _RECORD), _RECORD, folder=folder)
    except AmxError:
        return None


def _delete(folder: Path) -> None:
    for file in folder.glob("*"):
        forget_digest(file)
    for path in (folder, *folder.parent.glob(f".{folder.name}.*-partial")):
        if path.exists():
            shutil.rmtree(path)


def _title(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", Path(name).name).strip("-")[:64]


@functools.cache
def _release() -> str:
    return version("onnxruntime-ep-amx")


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]
