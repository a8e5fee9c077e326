"""Whether a file has changed or is damaged, by its SHA-256.

Hashing a model takes as long as opening it. So a digest is noted with its file's fingerprint,
and holds until that changes: a file is read once after each write or copy.
"""

import hashlib
import os
import time
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.changes import WatchedFile
from onnxruntime_ep_amx.stored.folder import (
    MODEL_FILE,
    READOUT_FILE,
    TOKEN_WEIGHTS_FILE,
    WEIGHTS_FILE,
    StrPath,
    is_exported,
    read_manifest,
)
from onnxruntime_ep_amx.stored.notes import delete_note, read_note, write_note

# The graph holds the small tensors.
_FILES = (MODEL_FILE, READOUT_FILE, WEIGHTS_FILE, TOKEN_WEIGHTS_FILE)

# A file system's clock moves in steps, and a second write within a step leaves no trace.
_STEP_NS = 20 * 10**6
_COARSE_STEP_NS = 2 * 10**9  # Where times are whole seconds.

_notes_of_process: dict[str, list[object]] = {}  # These serve where the cache cannot be written.


def compute_checksums(folder: Path) -> dict[str, str]:
    """For the manifest of a folder that is being written."""
    checksums = {}
    for name in _FILES:
        with suppress(FileNotFoundError), (folder / name).open("rb") as opened:
            checksums[name] = _sha256(opened)
    return checksums


def check_weights(folder: StrPath, *, reread: bool = False) -> bool:
    """Raises if the weights are not those that were written. False if no checksum is stored.

    `reread` also finds what a failing disk changes, which `stat` does not show.
    """
    stored = read_manifest(folder).checksums if is_exported(folder) else {}
    for name, checksum in stored.items():
        file = Path(folder, name)
        is_there = name in _FILES and file.is_file()
        try:
            if is_there and digest(file, reread=reread) == checksum:
                continue
        except OSError as error:
            raise AmxError(f"Cannot read {file}: {error.strerror}") from error
        fault = "does not match its checksum" if is_there else "is missing"
        raise AmxError(f"{file} {fault}: copy or export the model again")
    return bool(stored)


def digest(file: Path | WatchedFile, *, reread: bool = False) -> str:
    watched = WatchedFile(file) if isinstance(file, Path) else file
    key, now = str(watched.path), watched.fingerprint()
    note = _notes_of_process.get(key)
    if not note or note[0] != list(now):
        note = read_note(key)
    if note and note[0] == list(now) and not reread:
        return str(note[1])

    step = _STEP_NS if now.ctime_ns % 10**9 else _COARSE_STEP_NS
    is_settled = time.time_ns() - now.ctime_ns >= step
    found = _sha256(watched.opened)
    if is_settled:
        _notes_of_process[key] = [list(now), found]
        # Or else a power cut could leave the note and the file's times, but not its data.
        with suppress(OSError):  # A read-only file system may refuse, and has nothing to lose.
            os.fsync(watched.opened)
        write_note(key, _notes_of_process[key])
    return found


def forget_digest(file: Path) -> None:
    delete_note(str(file.absolute()))


def _sha256(opened: BufferedReader) -> str:
    opened.seek(0)
    return hashlib.file_digest(opened, "sha256").hexdigest()
