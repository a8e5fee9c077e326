"""Casts and reshapes that change nothing would come between the nodes of a pattern."""

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass
from onnxscript.rewriter.pattern import ANY_VALUE

from .probing import Probe
from .rewriting import Builder, Matcher, Pattern, rewrite


def remove_idle_nodes(model: ir.Model, probe: Probe) -> None:
    def cast(op: Matcher, x: Pattern) -> Pattern:
        return op.Cast(x, _outputs=["result"])

    def skip_cast(op: Builder, x: ir.Value, result: ir.Value) -> ir.Value | None:
        return op.Identity(x) if x.dtype and x.dtype == result.dtype else None

    def reshape(op: Matcher, x: Pattern) -> Pattern:
        return op.Reshape(x, ANY_VALUE, _outputs=["result"])

    def skip_reshape(op: Builder, x: ir.Value, result: ir.Value) -> ir.Value | None:
        # What is weight-free will be probed at other sizes, and must stay as it is.
        return op.Identity(x) if x.shape == result.shape and not probe.is_weight_free(x) else None

    rewrite(model, (cast, skip_cast), (reshape, skip_reshape))
    IdentityEliminationPass()(model)
