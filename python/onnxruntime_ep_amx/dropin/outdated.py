"""Fused graphs that still run, but that today's `optimize` would write with other results."""

import onnx_ir as ir

from onnxruntime_ep_amx import _native

_FIRST_WITH_PADDING = 4  # of the graph's versions


def lacks_padding(model: ir.Model) -> bool:
    """Whether another exporter's graph was fused so that its outputs are zero at padding."""
    graph = model.graph
    ours = {node.op_type: node for node in graph if node.domain == _native.DOMAIN}
    check = ours.get("CheckVersion")
    version = check.attributes.get_int("version", 1) if check else 1
    takes_text = all(len(value.shape or ()) <= 2 for value in graph.inputs)
    is_foreign = model.producer_name != "onnxruntime-ep-amx"
    is_suspect = takes_text and is_foreign and version < _FIRST_WITH_PADDING
    return is_suspect and "UnpackTokens" in ours and any(map(_may_be_by_place, graph.outputs))


def _may_be_by_place(output: ir.Value) -> bool:
    shape = output.shape
    return shape is None or len(shape) > 2 or (len(shape) == 2 and shape.is_dynamic(1))
