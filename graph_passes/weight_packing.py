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


def exact_layers(layers: int) -> list[int]:
    """The layers that stay bf16 in an int8 model: the first tenth and the last.

    Their errors weigh most, since all later layers build on the first and the head reads the last.
    The last is also nearly free where it runs for the pooled tokens only.
    """
    first = round(layers / 10)
    return [*range(first), layers - 1] if first else []


def pack_weights(model: ir.Model, weights: str) -> None:
    ours = [node for node in model.graph if node.domain == DOMAIN]
    exact = exact_layers(sum(node.op_type == "GatedMlp" for node in ours))
    layer = 0
    for node in ours:
        stored = "bf16" if layer in exact else weights
        for index, gated in PACKED_INPUTS.get(node.op_type, {}).items():
            node.replace_input_with(index, _packed(model.graph, node, index, stored, gated))
        layer += node.op_type == "GatedMlp"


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
