"""Matrices become blobs in the kernels' layout, each packed only when it is written."""

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError

from .constants import Array, add_lazy, dims, reader
from .rewriting import DOMAIN, operand

WEIGHT_FORMATS = ("bf16", "int8")

# For each operator, the inputs that it takes packed, and whether as gated.
PACKED_INPUTS = {
    "QkvProjection": {2: False},
    "Linear": {1: False},
    "GatedMlp": {2: True, 3: False},
}


def pack_weights(model: ir.Model, weights: str) -> None:
    for node in model.graph:
        if node.domain == DOMAIN:
            for index, gated in PACKED_INPUTS.get(node.op_type, {}).items():
                node.replace_input_with(index, _packed(model.graph, node, index, weights, gated))


def _packed(graph: ir.Graph, node: ir.Node, index: int, weights: str, gated: bool) -> ir.Value:
    matrix = operand(node, index)
    read = reader(matrix)

    def pack() -> Array:
        try:
            return _native.pack_weights(np.ascontiguousarray(read()), weights, gated)
        except ValueError as error:
            raise AmxError(f"Cannot pack the weights of {node.name}: {error}") from error

    outputs, inputs = dims(matrix)
    size = _native.packed_size(outputs, inputs, weights, gated)
    return add_lazy(graph, "packed", [size], pack, ir.DataType.UINT8)
