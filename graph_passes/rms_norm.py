"""RMSNorm, spelled out or as the standard operator, becomes RmsNorm."""

import onnx_ir as ir
from onnxscript.rewriter.pattern import OrValue

from .constants import add_vector, dims, is_weight, scalar
from .rewriting import DOMAIN, Builder, Matcher, Pattern, attributes_of, rewrite


def fuse_rms_norm(model: ir.Model) -> None:
    def fused(op: Builder, x: ir.Value, gain: ir.Value, epsilon: float | None) -> ir.Value | None:
        if epsilon is None or not is_weight(gain, rank=1) or dims(gain) != dims(x)[-1:]:
            return None
        gain = add_vector(model.graph, "gain", gain)
        return op.RmsNorm(x, gain, epsilon=epsilon, _domain=DOMAIN)

    def normalized(op: Matcher, x: Pattern, epsilon: Pattern) -> Pattern:
        square = OrValue([op.Pow(x, 2.0), op.Mul(x, x)])
        mean = op.ReduceMean(square, _allow_other_inputs=True, _outputs=["mean"])
        root = op.Sqrt(op.Add(mean, epsilon))
        inverse = OrValue([op.Reciprocal(root), op.Div(1.0, root)])
        return OrValue([op.Mul(x, inverse), op.Div(x, root)])

    def gain_first(op: Matcher, x: Pattern, gain: Pattern, epsilon: Pattern) -> Pattern:
        return op.Mul(gain, normalized(op, x, epsilon))

    def gain_last(op: Matcher, x: Pattern, gain: Pattern, epsilon: Pattern) -> Pattern:
        return op.Mul(normalized(op, x, epsilon), gain)

    def from_parts(
        op: Builder, x: ir.Value, gain: ir.Value, epsilon: ir.Value, mean: ir.Value
    ) -> ir.Value | None:
        over_last_axis = dims(mean) == (*dims(x)[:-1], 1)
        return fused(op, x, gain, scalar(epsilon)) if over_last_axis else None

    def standard(op: Matcher, x: Pattern, gain: Pattern) -> Pattern:
        return op.RMSNormalization(x, gain, _outputs=["result"])

    def from_standard(
        op: Builder, x: ir.Value, gain: ir.Value, result: ir.Value
    ) -> ir.Value | None:
        attributes = attributes_of(result)
        if attributes.get_int("axis", -1) not in (-1, len(dims(x)) - 1):
            return None
        return fused(op, x, gain, attributes.get_float("epsilon", 1e-5))

    rewrite(model, (gain_first, from_parts), (gain_last, from_parts), (standard, from_standard))
