"""Checksums of a folder's weights. Opening a model skips them: they cost a read of every page."""

import hashlib
from pathlib import Path

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import (
    MODEL_FILE,
    READOUT_FILE,
    WEIGHTS_FILE,
    StrPath,
    is_exported,
    read_manifest,
)

_FILES = (MODEL_FILE, READOUT_FILE, WEIGHTS_FILE)  # The graph holds the small tensors.


def compute_checksums(folder: Path) -> dict[str, str]:
    return {name: _sha256(folder / name) for name in _FILES if (folder / name).exists()}


def check_weights(folder: StrPath) -> bool:
    """Raises if the weights are not those that were written. False if no checksum is stored."""
    stored = read_manifest(folder).checksums if is_exported(folder) else {}
    found = compute_checksums(Path(folder)) if stored else {}
    for name, checksum in stored.items():
        if found.get(name) != checksum:
            fault = "does not match its checksum" if name in found else "is missing"
            raise AmxError(f"{Path(folder, name)} {fault}: copy or export the model again")
    return bool(stored)


def _sha256(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
