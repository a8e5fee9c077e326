"""The add that follows a GEMM moves into it."""

import onnx_ir as ir

from ..operators import optional, update
from ..rewriting import DOMAIN, either_order, nodes_of, remove_unused, replace, sole_user


def fuse_residual(model: ir.Model) -> None:
    for add in nodes_of(model.graph, "Add"):
        for result, residual in either_order(add):
            gemm = result.producer()
            if not gemm or gemm.domain != DOMAIN or gemm.op_type not in ("Linear", "Mlp"):
                continue
            fits = residual.shape == result.shape and residual is not result
            if fits and sole_user(result) and not optional(gemm, "residual"):
                update(gemm, residual=residual)
                add.prepend(gemm)
                replace(add.outputs[0], result)
                break
    remove_unused(model)
