"""Which nodes can run on packed tokens: those that treat each token by itself."""

import onnx_ir as ir

from ..constants import dims, integers
from ..inputs import Text
from ..operators import SCHEMAS
from ..preparation.opset import REDUCTIONS
from ..probing import Probe
from ..rewriting import ELEMENTWISE, PADDED, ancestors, operand

# Operators that work along an attribute `axis`, with its default.
ALONG_AXIS = {
    "Concat": 0,
    "Split": 0,
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization"), -1),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), -1),
}
# Operators that work along the axes of an input, with its index.
ALONG_INPUT = {"Slice": 3, **dict.fromkeys(REDUCTIONS, 1)}


def find_stream(probe: Probe) -> set[ir.Value]:
    """The hidden states that will be [tokens, channels]."""
    graph = probe.graph
    ours = [v for n in graph if n.domain == PADDED for v in n.outputs if probe.is_per_token(v)]
    layers = ancestors(ours)
    stream = set(ours)
    if isinstance(probe.inputs, Text):
        stream.add(probe.inputs.first_state)
    for node in graph:
        if node.domain or not _is_tokenwise(probe, node):
            continue
        operands = [operand(node, index) for index in token_inputs(node)]
        # After the layers, a node that needs the mask is left for pooling to recognise.
        needs_more = any(x not in stream and not is_shared(x) for x in operands)
        if stream.intersection(operands) and (node.outputs[0] in layers or not needs_more):
            stream.update(node.outputs)
    return stream


def token_inputs(node: ir.Node) -> list[int]:
    """The inputs of a tokenwise node that may differ from token to token."""
    given = [index for index, value in enumerate(node.inputs) if value]
    if node.domain:
        names = [parameter.name for parameter in SCHEMAS[node.op_type].inputs]
        return [index for index in given if names[index] in ("x", "q", "kv", "residual")]
    return given if node.op_type in (*ELEMENTWISE, "Concat") else [0]


def is_shared(value: ir.Value) -> bool:
    """Whether `value` broadcasts over both batch and length."""
    return value.shape is not None and set(dims(value)[:-1]) <= {1}


def _is_tokenwise(probe: Probe, node: ir.Node) -> bool:
    if not all(probe.is_per_token(v) and v.dtype == ir.DataType.FLOAT for v in node.outputs):
        return False
    if node.op_type in ALONG_AXIS:
        return node.attributes.get_int("axis", ALONG_AXIS[node.op_type]) in (-1, 2)
    if node.op_type in ALONG_INPUT:
        axes = (*node.inputs, None, None, None)[ALONG_INPUT[node.op_type]]
        return probe.is_per_token(operand(node)) and integers(axes) in ([-1], [2])
    return node.op_type in ELEMENTWISE
