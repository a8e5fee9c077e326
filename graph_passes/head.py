"""What follows the last layer stays in float32, and runs for the pooled tokens alone."""

from collections.abc import Callable

import onnx_ir as ir

from .rewriting import DOMAIN, Builder, Matcher, Pattern, made_by, operand, rewrite


def fuse_head(model: ir.Model) -> None:
    for node in model.graph:
        is_plain_product = made_by(node.outputs[0], "Linear") and len(node.inputs) <= 3
        if is_plain_product and not made_by(operand(node), "Attention"):
            node.op_type = "Head"

    def pooled(op: Matcher, result: Pattern, rows: Pattern) -> Pattern:
        return op.Gather(result, rows)

    def pooled_first(op: Builder, result: ir.Value, rows: ir.Value) -> ir.Value | None:
        node = made_by(result, "Head") or made_by(result, "RmsNorm")
        if not node or not made_by(rows, "PackTokens"):
            return None
        x, *constants = node.inputs
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        same: Callable[..., ir.Value] = getattr(op, node.op_type)
        return same(op.Gather(x, rows), *constants, **attributes, _domain=DOMAIN)

    while rewrite(model, (pooled, pooled_first)):
        pass
