"""Constant factors move into the weights of a GEMM."""

import numpy as np
import onnx_ir as ir

from ..constants import Array, add_constant, add_lazy, dims, is_weight, quantized, reader
from ..operators import optional, update
from ..quantized import QuantizedTensor
from ..rewriting import PADDED, either_order, nodes_of, remove_unused, replace, sole_user


def absorb_layer_scales(model: ir.Model) -> None:
    """DINOv2's factor for each channel would stand between a GEMM and its residual."""
    for linear in nodes_of(model.graph, "Linear", domain=PADDED):
        (result,) = linear.outputs
        if (product := sole_user(result)) and product.op_type == "Mul":
            factors = next(other for one, other in either_order(product) if one is result)
            if is_weight(factors, rank=1) and dims(factors) == dims(result)[-1:]:
                scale_outputs(linear, reader(factors)().astype(np.float32))
                replace(product.outputs[0], result)
    remove_unused(model)


def scale_outputs(linear: ir.Node, factors: Array | float) -> None:
    """Before any activation."""
    _scale(linear, "weights", np.reshape(factors, (-1, 1)))
    _scale(linear, "bias", factors)


def scale_inputs(linear: ir.Node, factor: float) -> None:
    _scale(linear, "weights", factor)


def _scale(linear: ir.Node, name: str, factors: Array | float) -> None:
    if (value := optional(linear, name)) is None:
        return
    assert linear.graph is not None
    read, wide = reader(value), np.asarray(factors, np.float32)
    if codes := quantized(value):
        scaled = add_constant(linear.graph, name, QuantizedTensor(codes.scaled(wide)))
    else:
        scaled = add_lazy(linear.graph, name, dims(value), lambda: read() * wide)
    update(linear, **{name: scaled})
