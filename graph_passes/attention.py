"""Masked softmax attention becomes CausalAttention(q, k, v), on [batch, heads, length, channels].

`qkv_projection` then gives it its final form, in which a group of heads shares its keys and values.
"""

import functools

import onnx_ir as ir
from onnxscript.rewriter.pattern import OrValue, Var

from .causal_mask import check_causal_mask
from .constants import dims
from .probing import Probe
from .rewriting import (
    DOMAIN,
    Builder,
    Matcher,
    NotFusable,
    Pattern,
    attributes_of,
    operand,
    rewrite,
)


def fuse_attention(model: ir.Model, probe: Probe) -> None:
    check_mask = functools.cache(functools.partial(check_causal_mask, probe))

    def zeroed_if_nan(op: Matcher, x: Pattern, zero: Pattern) -> Pattern:
        """How exporters tidy up after padding, which sees no key."""
        return op.Where(op.IsNaN(x), zero, x)

    def spelled_out(op: Matcher, scores: Pattern, mask: Pattern, v: Pattern) -> Pattern:
        weights = op.Softmax(op.Add(scores, mask), _outputs=["weights"])
        return op.MatMul(OrValue([zeroed_if_nan(op, weights, Var("zero")), weights]), v)

    def from_parts(
        op: Builder, scores: ir.Value, mask: ir.Value, v: ir.Value, weights: ir.Value, **_: ir.Value
    ) -> ir.Value:
        scores, scale = _unscaled(probe, scores)
        product = scores.producer()
        over_keys = len(dims(weights)) == 4 and attributes_of(weights).get_int("axis", -1) in (
            -1,
            3,
        )
        if not (product and product.op_type == "MatMul" and over_keys):
            raise NotFusable("its attention scores are not a scaled product of Q and K", scores)
        check_mask(mask, False)
        q, q_scale = _unscaled(probe, operand(product, 0))
        transposed, k_scale = _unscaled(probe, operand(product, 1))
        *leading, channels, length = dims(transposed)
        k = op.Transpose(transposed, perm=[*range(len(leading)), len(leading) + 1, len(leading)])
        k.shape = ir.Shape([*leading, length, channels])
        return op.CausalAttention(q, k, v, scale=scale * q_scale * k_scale, _domain=DOMAIN)

    def standard(op: Matcher, q: Pattern, k: Pattern, v: Pattern) -> Pattern:
        mask = Var("mask", can_match_none=True)
        return op.Attention(q, k, v, mask, _outputs=["result"])

    def from_standard(
        op: Builder, q: ir.Value, k: ir.Value, v: ir.Value, mask: ir.Value | None, result: ir.Value
    ) -> ir.Value:
        attributes = attributes_of(result)
        if len(dims(q)) != 4:
            raise NotFusable("its attention is not on [batch, heads, length, channels]", result)
        if attributes.get_float("softcap", 0.0):
            raise NotFusable("its attention caps its scores", result)
        check_mask(mask, bool(attributes.get_int("is_causal", 0)))
        scale = attributes.get_float("scale", dims(q)[-1] ** -0.5)
        return op.CausalAttention(q, k, v, scale=scale, _domain=DOMAIN)

    def tidied(op: Matcher, q: Pattern, k: Pattern, v: Pattern, zero: Pattern) -> Pattern:
        result = op.CausalAttention(q, k, v, _domain=DOMAIN, _outputs=["result"])
        return zeroed_if_nan(op, result, zero)

    def untidied(
        op: Builder, q: ir.Value, k: ir.Value, v: ir.Value, result: ir.Value, zero: ir.Value
    ) -> ir.Value:
        scale = attributes_of(result).get_float("scale")
        return op.CausalAttention(q, k, v, scale=scale, _domain=DOMAIN)

    if not rewrite(model, (spelled_out, from_parts), (standard, from_standard)):
        raise NotFusable("there is nothing to fuse, as it has no masked softmax attention")
    rewrite(model, (tidied, untidied))


def _unscaled(probe: Probe, value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as another value times a number."""
    node = value.producer()
    if node and node.op_type in ("Mul", "Div") and (number := probe.constant(operand(node, 1))):
        inner, factor = _unscaled(probe, operand(node, 0))
        return inner, factor * number if node.op_type == "Mul" else factor / number
    return value, 1.0
