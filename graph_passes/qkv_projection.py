"""Three products with their head norms and rotations become one QkvProjection.

Its Attention is grouped-query: however the graph repeated the key and value heads, they are read
in place. `padding` later gives both operators what they need to know of positions.
"""

import dataclasses
import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE

from .constants import Array, add_constant, add_stacked, dims, reader
from .rewriting import (
    DOMAIN,
    Builder,
    Matcher,
    NotFusable,
    Pattern,
    attributes_of,
    made_by,
    operand,
    rewrite,
)

RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Flatten")


@dataclasses.dataclass
class Heads:
    """How the queries, keys or values of one attention are made."""

    linear: ir.Node
    count: int
    norm: ir.Node | None = None
    frequencies: ir.Value | None = None


def fuse_qkv_projection(model: ir.Model) -> None:
    graph = model.graph

    def attended(op: Matcher, q: Pattern, k: Pattern, v: Pattern) -> Pattern:
        heads = op.CausalAttention(q, k, v, _domain=DOMAIN, _outputs=["heads"])
        return op.Reshape(op.Transpose(heads, perm=[0, 2, 1, 3]), ANY_VALUE, _outputs=["merged"])

    def fused(
        op: Builder, q: ir.Value, k: ir.Value, v: ir.Value, heads: ir.Value, merged: ir.Value
    ) -> ir.Value:
        batch, count, length, head_dim = dims(heads)
        parts = queries, keys, values = [_trace_heads(x, head_dim) for x in (q, k, v)]
        norm = made_by(operand(queries.linear), "RmsNorm")
        if not norm or any(operand(part.linear) is not norm.outputs[0] for part in parts):
            raise NotFusable("Q, K and V do not come from one RMSNorm", operand(queries.linear))
        if not queries.frequencies or keys.frequencies is not queries.frequencies:
            raise NotFusable("its queries and keys do not share a rotary embedding", q)
        if values.norm or values.frequencies:
            raise NotFusable("its values are normalised or rotated", v)
        counts_agree = queries.count == count and keys.count == values.count
        if not counts_agree or dims(merged) != (batch, length, count * head_dim):
            raise NotFusable("its heads are not grouped and merged in order", merged)
        norms = filter(None, (norm, queries.norm, keys.norm))
        epsilon, *others = {node.attributes.get_float("epsilon") for node in norms}
        if others:
            raise NotFusable("the norms of one layer differ in epsilon", q)

        sizes = {"heads": count, "kv_heads": keys.count, "head_dim": head_dim}
        projected: Any = op.QkvProjection(
            *norm.inputs,
            add_stacked(graph, "qkv", *(operand(part.linear, 1) for part in parts)),
            queries.frequencies,
            _joined_bias(graph, [part.linear for part in parts]),
            *(operand(part.norm, 1) if part.norm else None for part in (queries, keys)),
            **sizes,
            epsilon=epsilon,
            _domain=DOMAIN,
            _outputs=2,
        )
        scale = attributes_of(heads).get_float("scale")
        return op.Attention(*projected, **sizes, scale=scale, _domain=DOMAIN)

    rewrite(model, (attended, fused))


def _trace_heads(value: ir.Value, head_dim: int) -> Heads:
    """Go back to the product behind `value`, then follow where each of its elements is moved."""
    steps: list[ir.Node] = []
    source = value
    while not (linear := made_by(source, "Linear")):
        node = source.producer()
        if not node or node.op_type not in (*RESHAPES, "Transpose", "Expand", "RmsNorm", "Rotate"):
            raise NotFusable("Q, K or V passes through more than a norm and a rotation", source)
        steps.insert(0, node)
        source = operand(node)
    if len(dims(source)) != 3 or dims(source)[2] % head_dim or len(linear.inputs) > 3:
        raise NotFusable("Q, K or V is not a plain product", source)

    batch, length, width = dims(source)
    heads = Heads(linear, width // head_dim)
    places = np.arange(math.prod(dims(source))).reshape(batch, length, width)
    in_order = places.reshape(batch, length, -1, head_dim).swapaxes(1, 2)

    def is_split(places: Array) -> bool:
        """Whether this is [batch, heads, length, channels], each head as often as any other."""
        repeats = places.size // in_order.size
        return np.array_equal(places, in_order.repeat(repeats, axis=1))

    for node in steps:
        result = node.outputs[0]
        if node.op_type in RESHAPES:
            places = places.reshape(dims(result))
        elif node.op_type == "Transpose":
            places = places.transpose(node.attributes.get_ints("perm"))
        elif node.op_type == "Expand":
            places = np.broadcast_to(places, dims(result))
        elif node.op_type == "RmsNorm":
            by_head = np.array_equal(
                places, places[..., :1] // head_dim * head_dim + np.arange(head_dim)
            )
            if not by_head or heads.norm or heads.frequencies:
                raise NotFusable("Q or K is not normalised by head, before its rotation", result)
            heads.norm = node
        else:
            if not is_split(places) or heads.frequencies:
                raise NotFusable("Q or K is not rotated once, by head", result)
            heads.frequencies = operand(node, 1)
    if not is_split(places):
        raise NotFusable("its heads are not split and repeated in order", value)
    return heads


def _joined_bias(graph: ir.Graph, linears: list[ir.Node]) -> ir.Value | None:
    if all(len(linear.inputs) == 2 for linear in linears):
        return None
    parts = [
        reader(operand(linear, 2))()
        if len(linear.inputs) > 2
        else np.zeros(dims(operand(linear, 1))[0], np.float32)
        for linear in linears
    ]
    return add_constant(graph, "bias", np.concatenate(parts))
