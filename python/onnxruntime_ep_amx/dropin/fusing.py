"""Fusing a graph so that a caller of the original cannot tell the two apart."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxruntime_ep_amx.export.writing import fuse_and_save
from onnxruntime_ep_amx.graph_passes import NotFusable, Report
from onnxruntime_ep_amx.graph_passes.checks import check_valid
from onnxruntime_ep_amx.graph_passes.pipeline import cast_outputs
from onnxruntime_ep_amx.graph_passes.preparation.kv_cache import remove_cache
from onnxruntime_ep_amx.graph_passes.preparation.opset import raise_opset
from onnxruntime_ep_amx.graph_passes.preparation.standardize import standardize
from onnxruntime_ep_amx.graph_passes.rewriting import remove_unused
from onnxruntime_ep_amx.graph_passes.towers import cut_out, find_towers, put_back
from onnxruntime_ep_amx.messages import RunError, log
from onnxruntime_ep_amx.stored.folder import MODEL_FILE
from onnxruntime_ep_amx.stored.onnx_files import load_model, save_model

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
        try:
            return {"notes": _fuse(model, folder, pad_id=pad_id).notes}
        except NotFusable as refusal:
            return {"notes": _fuse_towers(model, folder, pad_id, refusal)}
    except (MemoryError, OSError, RunError):
        raise  # No fault of the graph, so another try may succeed.
    except Exception as error:  # The passes meet graphs here that nobody meant for them.
        shutil.rmtree(folder)
        folder.mkdir()
        return {"refusal": str(error.reason if isinstance(error, NotFusable) else error)}


def _fuse(model: ir.Model, folder: Path, **options: Any) -> Report:
    return fuse_and_save(
        model,
        folder,
        is_foreign=True,
        after_fusing=partial(_finish, model.graph),
        keep_output_types=True,
        keep_vocabulary=True,
        needs_mask=False,
        has_fallback=True,
        **options,
    )


def _fuse_towers(model: ir.Model, folder: Path, pad_id: int | None, why: NotFusable) -> list[str]:
    """Gives the notes. `why` the whole was refused is raised again if there is no tower to fuse."""
    whole = model.clone()
    standardize(whole)
    raise_opset(whole)
    graph, scratch = whole.graph, folder / "towers"
    notes: list[str] = []
    refusals: list[str] = []
    towers = [x for x in find_towers(graph) if {*x.outputs} != {*graph.outputs}]
    parts = [cut_out(whole, tower) for tower in towers]
    for index, (tower, part) in enumerate(zip(towers, parts, strict=True)):
        (place := scratch / str(index)).mkdir(parents=True)
        try:
            # The rest of the graph may read any of the padding.
            notes += _fuse(part, place, pad_id=pad_id, exact_padding=True).notes
        except NotFusable as error:
            why = why if tower.inputs == list(graph.inputs) else error
            refusals.append(
                f"The transformer that reads `{tower.inputs[0].name}` is not fused, and is slower: "
                f"{error.reason}."
            )
        else:
            put_back(whole, tower, load_model(place / MODEL_FILE))
    if len(refusals) == len(towers):
        raise why
    remove_unused(whole)
    cast_outputs(graph, [value.dtype for value in model.graph.outputs])
    _keep_signature(model.graph, graph)
    save_model(whole, folder)
    shutil.rmtree(scratch)
    for refusal in refusals:
        log.warning(refusal)
    return notes + refusals


def _finish(declared: ir.Graph, fused: ir.Model, report: Report) -> None:
    types = (value.dtype for value in fused.graph.inputs)
    if report.takes_text and any(dtype and dtype.is_floating_point() for dtype in types):
        raise NotFusable("its mask is of floats, and so may give a token any weight")
    _keep_signature(declared, fused.graph)


def _keep_signature(declared: ir.Graph, graph: ir.Graph) -> None:
    inputs = [value for value in declared.inputs if not value.is_initializer()]
    # Callers size their buffers by the declared shapes. An image keeps the size that it was fused
    # for, so that another size is refused, and goes to the original.
    for value, before in zip(
        (*graph.inputs, *graph.outputs), (*inputs, *declared.outputs), strict=True
    ):
        if (value.name, value.type) != (before.name, before.type):
            raise NotFusable(f"the passes would change the name or the type of `{before.name}`")
        if before.shape is not None and (len(before.shape) != 4 or value.is_graph_output()):
            value.shape = before.shape
    graph.doc_string = declared.doc_string
