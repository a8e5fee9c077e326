"""A constant vector that is added to a GEMM or a LayerNorm is its bias."""

import onnx_ir as ir

from ..constants import add_vector, dims, is_weight
from ..operators import optional, update
from ..rewriting import PADDED, either_order, nodes_of, remove_unused, replace, sole_user


def absorb_biases(model: ir.Model, op_type: str) -> None:
    for node in nodes_of(model.graph, op_type, domain=PADDED):
        (result,) = node.outputs
        add = sole_user(result)
        if not add or add.op_type != "Add" or optional(node, "bias"):
            continue
        bias = next(other for one, other in either_order(add) if one is result)
        if is_weight(bias, rank=1) and dims(bias) == dims(result)[-1:]:
            update(node, bias=add_vector(model.graph, "bias", bias))
            replace(add.outputs[0], result)
    remove_unused(model)
