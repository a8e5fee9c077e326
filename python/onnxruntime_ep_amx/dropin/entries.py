"""A model's fused graph in the cache. Finding one that is there imports none of the passes."""

import shutil
import zlib
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.stored.cache import Entry, cached
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, WEIGHTS_FILE

from .source import Source

_CHUNK_BYTES = 1 << 18


def fused_graph(source: Source, name: str) -> Path:
    """The fused graph's file, which is made if need be. An AmxError says why there is none."""
    _check_promising(source)
    is_new = False

    def make(folder: Path) -> dict[str, Any]:
        from .fusing import write_fused

        nonlocal is_new
        is_new = True
        folder.mkdir()
        try:
            facts = write_fused(source, folder)
            if not source.is_unchanged():
                raise RunError("it changed while it was being read")
        except BaseException:
            shutil.rmtree(folder)  # A disk that this has filled is given back its space.
            raise
        return facts | {"checksums": _checksums(folder)}

    entry = cached(name, ["session", _native.GRAPH_VERSION, source.digests()], make, _is_intact)
    if not entry.facts["checksums"]:
        raise AmxError(entry.facts["refusal"])
    if not is_new:  # Or else the passes have just said this.
        for note in entry.facts["notes"]:
            warn_once(note)
    return entry.folder / MODEL_FILE


def _check_promising(source: Source) -> None:
    outline = source.outline
    if not outline.has_attention:
        raise AmxError("it has no attention")
    if outline.has_overridable_weights:
        raise AmxError("its weights are inputs too, which a run may override")
    if outline.external_files and not source.path:
        raise AmxError("its weights are not among its bytes: give its path")
    if selected_isa() == "portable":
        raise AmxError("the portable back end is no faster than ONNX Runtime's own")


def _is_intact(entry: Entry) -> bool:
    try:
        return bool(entry.facts["checksums"] == _checksums(entry.folder))
    except (KeyError, OSError, TypeError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    """Sizes and times would miss what a power cut leaves. A CRC is quick enough for every start."""
    files = [folder / MODEL_FILE, folder / WEIGHTS_FILE]
    return {file.name: _crc32(file) for file in files if file.exists()}


def _crc32(file: Path) -> int:
    checksum = 0
    with file.open("rb", buffering=0) as opened:
        while chunk := opened.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
