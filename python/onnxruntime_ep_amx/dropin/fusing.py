"""Fusing a graph so that a caller of the original cannot tell the two apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxruntime_ep_amx.graph_passes import NotFusable, Report, fuse
from onnxruntime_ep_amx.graph_passes.checks import check_valid
from onnxruntime_ep_amx.stored.onnx_files import load_model, save_model
from onnxruntime_ep_amx.tools.optimize import check_against_original

from .original import Original


class _Refusal(Exception):
    """A fault of the graph, which another try would meet again."""


def write_fused(source: Original, folder: Path, pad_id: int | None) -> dict[str, Any]:
    """Write the fused graph and return its `notes`, or write nothing and return the `refusal`."""
    if source.path:
        original = load_model(source.path)
    else:
        original = ir.from_proto(onnx.load_model_from_string(source.graph_bytes()))
    try:
        with _as_refusal():
            model, report = _fuse(original, pad_id)
        path = save_model(model, folder)
        with _as_refusal():
            check_against_original(original, path, report)
    except _Refusal as refusal:
        for file in folder.iterdir():
            file.unlink()
        return {"refusal": str(refusal)}
    return {"notes": report.notes}


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The passes meet graphs here that nobody meant for them.
        reason = error.reason if isinstance(error, NotFusable) else error
        raise _Refusal(reason) from error


def _fuse(original: ir.Model, pad_id: int | None) -> tuple[ir.Model, Report]:
    check_valid(original)
    model = original.clone()
    report = fuse(model, keep_output_types=True, pad_id=pad_id)
    graph, declared = model.graph, original.graph
    inputs = [value for value in declared.inputs if not value.is_initializer()]
    if report.takes_text and any(x.dtype and x.dtype.is_floating_point() for x in inputs):
        raise NotFusable("its mask is of floats, and so may give a token any weight")

    # Callers size their buffers by the declared shapes. An image keeps the size that it was fused
    # for, so that another size is refused, and goes to the original.
    for value, before in zip(
        (*graph.inputs, *graph.outputs), (*inputs, *declared.outputs), strict=True
    ):
        if (value.name, value.type) != (before.name, before.type):
            raise NotFusable(f"the passes would change the name or the type of `{before.name}`")
        if before.shape is not None and (report.takes_text or value.is_graph_output()):
            value.shape = before.shape
    graph.doc_string = declared.doc_string
    return model, report
