"""Norm, gate and up, SiLU, down and the residual become GatedMlp."""

import onnx_ir as ir

from .constants import add_stacked, dims
from .rewriting import DOMAIN, Builder, Matcher, Pattern, attributes_of, rewrite


def fuse_gated_mlp(model: ir.Model) -> None:
    def mlp(
        op: Matcher, x: Pattern, gain: Pattern, gate: Pattern, up: Pattern, down: Pattern
    ) -> Pattern:
        normed = op.RmsNorm(x, gain, _domain=DOMAIN, _outputs=["normed"])
        gated = op.Linear(normed, gate, _domain=DOMAIN)
        silu = op.Mul(gated, op.Sigmoid(gated))
        hidden = op.Mul(silu, op.Linear(normed, up, _domain=DOMAIN))
        return op.Linear(hidden, down, None, x, _domain=DOMAIN)

    def fused(
        op: Builder,
        x: ir.Value,
        gain: ir.Value,
        gate: ir.Value,
        up: ir.Value,
        down: ir.Value,
        normed: ir.Value,
    ) -> ir.Value | None:
        if dims(gate) != dims(up):
            return None
        gate_up = add_stacked(model.graph, "gate_up", gate, up)
        epsilon = attributes_of(normed).get_float("epsilon")
        return op.GatedMlp(x, gain, gate_up, down, epsilon=epsilon, _domain=DOMAIN)

    rewrite(model, (mlp, fused))
