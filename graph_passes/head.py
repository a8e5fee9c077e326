"""What follows the last layer stays in float32, and runs for the pooled tokens alone."""

from collections.abc import Callable

import onnx_ir as ir

from .constants import dims
from .rewriting import DOMAIN, Builder, Matcher, NotFusable, Pattern, made_by, operand, rewrite


def fuse_head(model: ir.Model, vocab_size: int) -> None:
    for node in model.graph:
        is_plain_product = made_by(node.outputs[0], "Linear") and len(node.inputs) <= 3
        if is_plain_product and not made_by(operand(node), "Attention"):
            node.op_type = "Head"
            if dims(operand(node, 1))[0] == vocab_size:
                raise NotFusable(
                    "it is a language model, with a logit for each token of its vocabulary: make "
                    "a classifier of its checkpoint with `ort-amx export --label`"
                )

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
