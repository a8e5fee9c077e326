"""The add that follows a product moves into it."""

import onnx_ir as ir
from onnxscript.rewriter.pattern import Var

from .constants import dims
from .probing import Probe
from .rewriting import DOMAIN, Builder, Matcher, Pattern, rewrite


def fuse_residual(model: ir.Model, probe: Probe) -> None:
    def added(op: Matcher, x: Pattern, weights: Pattern, residual: Pattern) -> Pattern:
        bias = Var("bias", can_match_none=True)
        return op.Add(residual, op.Linear(x, weights, bias, _domain=DOMAIN))

    def fused(
        op: Builder, x: ir.Value, weights: ir.Value, bias: ir.Value | None, residual: ir.Value
    ) -> ir.Value | None:
        if probe.is_weight_free(residual) or dims(residual) != (*dims(x)[:-1], dims(weights)[0]):
            return None
        return op.Linear(x, weights, bias, residual, _domain=DOMAIN)

    rewrite(model, (added, fused), commute=True)
