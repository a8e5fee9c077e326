"""Fusing a graph so that a caller of the original cannot tell the two apart."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxruntime_ep_amx.export.writing import fuse_and_save
from onnxruntime_ep_amx.graph_passes import NotFusable, Report
from onnxruntime_ep_amx.graph_passes.checks import check_valid
from onnxruntime_ep_amx.graph_passes.preparation.kv_cache import remove_cache
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.stored.onnx_files import load_model

from .original import Original


def write_fused(original: Original, folder: Path, pad_id: int | None) -> dict[str, Any]:
    """Write the fused graph and return its `notes`, or write nothing and return the `refusal`."""
    if original.path:
        model = load_model(original.path)
    else:
        model = ir.from_proto(onnx.load_model_from_string(original.graph_bytes()))
    try:
        check_valid(model)
        remove_cache(model)
        report = fuse_and_save(
            model,
            folder,
            is_foreign=True,
            after_fusing=partial(_keep_signature, model.graph),
            keep_output_types=True,
            keep_vocabulary=True,
            pad_id=pad_id,
        )
    except (MemoryError, OSError, RunError):
        raise  # No fault of the graph, so another try may succeed.
    except Exception as error:  # The passes meet graphs here that nobody meant for them.
        for file in folder.iterdir():
            file.unlink()
        return {"refusal": str(error.reason if isinstance(error, NotFusable) else error)}
    return {"notes": report.notes}


def _keep_signature(declared: ir.Graph, fused: ir.Model, report: Report) -> None:
    graph = fused.graph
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
