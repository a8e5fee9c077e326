"""ONNX Runtime's operators for decoders, as its genai builder writes them, in standard ones."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .. import building
from ..building import Before
from ..rewriting import NotFusable, ancestors, given, made_by, operand
from .rotary_cache import frequencies_of

# Any other input or attribute of GroupQueryAttention changes what it computes, unless it is off.
KNOWN_INPUTS = {0, 1, 2, 5, 6, 7, 8, 9, 10}
SIZES = {"num_heads", "kv_num_heads", "local_window_size"}
KNOWN_ATTRIBUTES = {*SIZES, "causal", "do_rotary", "scale"}
OFF = (0, -1, "NONE")


def rotary_embedding(op: Before, node: ir.Node) -> Sequence[ir.Value]:
    x, positions, cos, sin = (operand(node, index) for index in range(4))
    if node.attributes.get_int("interleaved") or node.attributes.get_int("rotary_embedding_dim"):
        raise NotFusable("its rotary embedding is interleaved or partial", node.outputs[0])
    if made_by(x, "Transpose"):  # [batch, heads, length, channels]
        return [_rotated(op, x, positions, cos, sin, heads_axis=1)]
    heads = op.Reshape(x, [0, 0, -1, frequencies_of(cos, sin).head_dim])
    return [op.Reshape(_rotated(op, heads, positions, cos, sin), [0, 0, -1])]


def group_query_attention(op: Before, node: ir.Node) -> Sequence[ir.Value]:
    _check_known(node)
    attributes, mask = node.attributes, _mask_behind(operand(node, 5))
    heads, kv_heads = (attributes[name].as_int() for name in ("num_heads", "kv_num_heads"))
    counts = [heads, kv_heads, kv_heads]
    if given(node, 1):
        q, k, v = (op.Reshape(operand(node, i), [0, 0, n, -1]) for i, n in enumerate(counts))
    else:
        packed = op.Reshape(operand(node), [0, 0, sum(counts), -1])
        q, k, v = op.several(3, "Split", packed, counts, axis=2)

    if attributes.get_int("do_rotary"):
        positions = given(node, 9) or op.Unsqueeze(building.columns(op, mask), [0])
        q, k = (_rotated(op, x, positions, operand(node, 7), operand(node, 8)) for x in (q, k))
    k, v = (op.Expand(op.Unsqueeze(x, [3]), [heads // kv_heads, 1]) for x in (k, v))
    q, k, v = (op.Transpose(op.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3]) for x in (q, k, v))

    scores = op.plus(
        building.scaled_scores(op, q, k, attributes.get_float("scale")), given(node, 10)
    )
    scores = op.Where(_seen(op, node, mask), scores, np.finfo(np.float32).min)
    return [building.weighted_values(op, scores, v)]


def _check_known(node: ir.Node) -> None:
    unknown = [f"input {i}" for i, x in enumerate(node.inputs) if x and i not in KNOWN_INPUTS]
    unknown += [
        name
        for name, attribute in node.attributes.items()
        if name not in KNOWN_ATTRIBUTES and attribute.value not in OFF
    ]
    if unknown:
        raise NotFusable(f"its GroupQueryAttention has {' and '.join(unknown)}", node.outputs[0])


def _mask_behind(lengths: ir.Value) -> ir.Value:
    """The operator takes the mask's sums, which say the same only of padding at the end."""
    inputs = [value for value in ancestors([lengths]) if value.is_graph_input()]
    if len(inputs) != 1 or len(inputs[0].shape or ()) != 2:
        raise NotFusable("its GroupQueryAttention does not take its lengths from a mask", lengths)
    return inputs[0]


def _seen(op: Before, node: ir.Node, mask: ir.Value) -> ir.Value:
    seen = op.Unsqueeze(op.Cast(mask, to=ir.DataType.BOOL), [1, 2])
    keys = building.columns(op, mask)
    behind = op.Sub(op.Unsqueeze(keys, [1]), keys)
    if node.attributes.get_int("causal", 1):
        seen = op.And(seen, op.GreaterOrEqual(behind, 0))
    if (window := node.attributes.get_int("local_window_size", -1)) > 0:
        seen = op.And(seen, op.Less(behind, window))
    return seen


def _rotated(
    op: Before, x: ir.Value, positions: ir.Value, cos: ir.Value, sin: ir.Value, heads_axis: int = 2
) -> ir.Value:
    frequencies = frequencies_of(cos, sin)
    steps = op.Unsqueeze(op.Cast(positions, to=ir.DataType.FLOAT), [heads_axis, 3])
    half = op.Mul(steps, frequencies.constant)
    angles = op.Concat(half, half, axis=-1)
    cos, sin = (op.Mul(table, frequencies.stretch) for table in (op.Cos(angles), op.Sin(angles)))
    low, high = op.several(2, "Split", x, axis=-1, num_outputs=2)
    return op.Add(op.Mul(x, cos), op.Mul(op.Concat(op.Neg(high), low, axis=-1), sin))
