"""An RMSNorm before attention or an MLP moves into its first GEMM."""

import onnx_ir as ir

from ..operators import required, update
from ..rewriting import DOMAIN, made_by, nodes_of, remove_unused


def fuse_input_norm(model: ir.Model) -> None:
    for node in nodes_of(model.graph, "QkvProjection", "Mlp", domain=DOMAIN):
        norm = made_by(required(node, "x"), "RmsNorm", DOMAIN)
        if not norm or len(norm.outputs[0].uses()) != 1:
            continue
        epsilon = norm.attributes.get_float("epsilon")
        # QkvProjection has one epsilon for this norm and those of the heads.
        if node.attributes.get_float("epsilon") in (None, epsilon):
            update(node, x=required(norm, "x"), gain=required(norm, "gain"), epsilon=epsilon)
    remove_unused(model)
