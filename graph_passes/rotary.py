"""The rotary embedding becomes Rotate(x, frequencies), which `qkv_projection` then absorbs."""

import functools

import onnx_ir as ir
from onnxscript.rewriter.pattern import Var

from .constants import add_constant, dims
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
from .rotary_table import find_frequencies


def fuse_rotary(model: ir.Model, probe: Probe) -> None:
    @functools.cache
    def frequencies(cos: ir.Value, sin: ir.Value, rows: ir.Value | None, size: int) -> ir.Value:
        found = find_frequencies(probe, cos, sin, rows, size)
        return add_constant(model.graph, "frequencies", found)

    def rotate_half(op: Matcher, x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
        low = op.Slice(x, _allow_other_inputs=True, _outputs=["low"])
        high = op.Slice(x, _allow_other_inputs=True, _outputs=["high"])
        turned = op.Concat(op.Neg(high), low, _outputs=["turned"])
        return op.Add(op.Mul(x, cos), op.Mul(turned, sin))

    def from_parts(
        op: Builder,
        x: ir.Value,
        cos: ir.Value,
        sin: ir.Value,
        low: ir.Value,
        high: ir.Value,
        turned: ir.Value,
    ) -> ir.Value:
        size = dims(x)[-1]
        halves = _channels(probe, low), _channels(probe, high)
        expected = range(size // 2), range(size // 2, size)
        if halves != expected or dims(turned) != dims(x) or dims(cos)[-1:] != (size,):
            raise NotFusable("its rotary embedding does not pair the two halves of a head", turned)
        return op.Rotate(x, frequencies(cos, sin, None, size), _domain=DOMAIN)

    def standard(op: Matcher, x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
        rows = Var("rows", can_match_none=True)
        return op.RotaryEmbedding(x, cos, sin, rows, _outputs=["result"])

    def from_standard(
        op: Builder,
        x: ir.Value,
        cos: ir.Value,
        sin: ir.Value,
        rows: ir.Value | None,
        result: ir.Value,
    ) -> ir.Value:
        attributes, size = attributes_of(result), dims(x)[-1]
        partial = attributes.get_int("rotary_embedding_dim", 0) not in (0, size)
        if partial or attributes.get_int("interleaved", 0):
            raise NotFusable("its rotary embedding does not pair the two halves of a head", result)
        return op.Rotate(x, frequencies(cos, sin, rows, size), _domain=DOMAIN)

    rewrite(model, (rotate_half, from_parts), (standard, from_standard))


def _channels(probe: Probe, part: ir.Value) -> range | None:
    """The range that a Slice takes from the last of four axes."""
    node = part.producer()
    assert node is not None
    bounds: list[float | None] = [None, None, 0, 1]
    for index, bound in enumerate(node.inputs[1:]):
        if bound:
            bounds[index] = probe.constant(bound)
    start, end, axis, step = bounds
    if start is None or end is None or axis not in (-1, 3) or step != 1 or len(dims(part)) != 4:
        return None
    return range(dims(operand(node))[-1])[int(start) : int(end)]
