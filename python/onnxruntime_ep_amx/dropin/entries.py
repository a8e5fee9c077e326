"""A model's fused graph in the cache. Finding one that is there imports none of the passes."""

from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.stored.cache import Entry, cached
from onnxruntime_ep_amx.stored.folder import MODEL_FILE

from .original import Original


def fused_graph(original: Original, name: str) -> Path:
    """The fused graph's file, which is made if need be. An AmxError says why there is none."""
    _check_promising(original)
    pad_id, is_new = original.pad_id(), False

    def make(folder: Path) -> dict[str, Any]:
        from .fusing import write_fused

        nonlocal is_new
        is_new = True
        folder.mkdir()
        facts = write_fused(original, folder, pad_id)
        if original.has_changed():
            raise RunError("it changed while it was being read")
        return facts

    def is_superseded(other: Entry) -> bool:
        """A path means one model at a time, and all models that are given as bytes share a name."""
        return original.path is not None or other.has_older_graph

    key = ["session", original.digests(), pad_id]
    entry = cached(str(original.path or name), key, make, is_superseded=is_superseded)
    if "refusal" in entry.facts:
        raise AmxError(entry.facts["refusal"])
    if not is_new:  # Or else the passes have just said this.
        for note in entry.facts["notes"]:
            warn_once(note)
    return entry.folder / MODEL_FILE


def _check_promising(original: Original) -> None:
    outline = original.outline
    if not outline.has_attention:
        raise AmxError("it has no attention")
    if outline.has_overridable_weights:
        raise AmxError("its weights are inputs too, which a run may override")
    if outline.external_files and not original.path:
        raise AmxError("its weights are not among its bytes: give its path")
    if selected_isa() == "portable":
        raise AmxError("the portable back end is no faster than ONNX Runtime's own")
