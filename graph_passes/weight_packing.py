"""Matrices become blobs in the kernels' layout, each packed only when it is written."""

import math

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError

from .constants import Array, add_lazy, dims, quantized, reader
from .operators import RECURRENT, SCHEMAS, optional, required
from .rewriting import DOMAIN, nodes_of, operand

WEIGHT_FORMATS = ("bf16", "int8", "int4")

# For each operator, the inputs that it takes packed.
PACKED_INPUTS = {
    name: [index for index, parameter in enumerate(schema.inputs) if parameter.type == "uint8"]
    for name, schema in SCHEMAS.items()
}


def check_format(weights: str) -> None:
    if weights not in WEIGHT_FORMATS:
        raise AmxError(f"weights must be bf16, int8 or int4, not {weights!r}")


def wider_layers(weights: str, layers: int) -> dict[int, str]:
    """The layers that take the next wider format: the last, and in int8 the first tenth too.

    Their errors weigh most, since all later layers build on the first and the head reads the last.
    The last is also nearly free where it runs for the pooled tokens only.
    """
    if weights == "int4" and layers > 1:
        return {layers - 1: "int8"}
    if weights == "int8" and (first := round(layers / 10)):
        return dict.fromkeys([*range(first), layers - 1], "bf16")
    return {}


def wider_mixers(weights: str, layers: int) -> int:
    """How many of the first layers feed a recurrent mixer in bf16: in int8, a quarter.

    Most of such a model's error comes from there.
    """
    return math.ceil(layers / 4) if weights == "int8" else 0


def vocabulary_format(weights: str) -> str:
    """The format of a language model's head, which every decoded token reads whole."""
    return "bf16" if weights == "bf16" else "int8"


def layer_starts(graph: ir.Graph) -> list[ir.Node]:
    """One node of each layer. Where attention is not fused, that is the MLP."""
    mixers = [node for node in graph if node.op_type == "QkvProjection" or _feeds_a_mixer(node)]
    return max(mixers, nodes_of(graph, "Mlp", domain=DOMAIN), key=len)


def pack_weights(model: ir.Model, weights: str) -> None:
    starts = layer_starts(model.graph)
    wider = wider_layers(weights, len(starts))
    layer, vocabulary = 0, _vocabulary_matrix(model.graph)
    packed: dict[ir.Value, ir.Value] = {}  # A tied matrix has two readers.
    for node in nodes_of(model.graph, *PACKED_INPUTS, domain=DOMAIN):
        layer = starts.index(node) if node in starts else layer
        stored = wider.get(layer, weights)
        if layer < wider_mixers(weights, len(starts)) and _feeds_a_mixer(node):
            stored = "bf16"
        gated = _gated_input(node)
        for index in PACKED_INPUTS[node.op_type]:
            if (matrix := operand(node, index)) not in packed:
                kind = vocabulary_format(weights) if matrix is vocabulary else stored
                packed[matrix] = _packed(model.graph, node, index, kind, index == gated)
            node.replace_input_with(index, packed[matrix])


def _feeds_a_mixer(node: ir.Node) -> bool:
    return any(use.idx == 0 and use.node.op_type in RECURRENT for use in node.outputs[0].uses())


def _vocabulary_matrix(graph: ir.Graph) -> ir.Value | None:
    """The weights of a language model's head."""
    packings, linears = (nodes_of(graph, kind, domain=DOMAIN) for kind in ("PackTokens", "Linear"))
    if linears and any(optional(node, "logits_mask") for node in packings):
        return required(linears[-1], "weights")
    return None


def _gated_input(node: ir.Node) -> int | None:
    """The input that holds the rows of both gate and up."""
    if node.op_type not in ("Mlp", "GatedMlp"):
        return None
    up = PACKED_INPUTS[node.op_type][0]
    return up if dims(operand(node, up))[0] != dims(required(node, "down"))[1] else None


def _packed(graph: ir.Graph, node: ir.Node, index: int, weights: str, gated: bool) -> ir.Value:
    matrix = operand(node, index)
    read, codes = reader(matrix), quantized(matrix)

    def pack() -> Array:
        try:
            if codes and codes.is_by_row and weights == "bf16":
                return _native.pack_weights(codes.centred(), weights, gated, codes.row_scales())
            return _native.pack_weights(np.ascontiguousarray(read()), weights, gated)
        except ValueError as error:
            raise AmxError(f"Cannot pack the weights of {node.name}: {error}") from error

    outputs, inputs = dims(matrix)
    size = _native.packed_size(outputs, inputs, weights, gated)
    return add_lazy(graph, "packed", [size], pack, ir.DataType.UINT8)
