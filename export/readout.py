"""The modules of sentence-transformers as nodes, from hidden states to a vector for each row.

`optimize` appends them to other exporters' graphs too, so they need no opset newer than 18.
"""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import math
from collections.abc import Sequence

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export import pooling
from onnxruntime_ep_amx.export.metadata.st_modules import (
    Activation,
    Dense,
    LayerNorm,
    Readout,
    Step,
)
from onnxruntime_ep_amx.export.tensors import Tensor


def apply_readout(
    builder: GraphBuilder, states: ir.Value, attended: ir.Value, readout: Readout
) -> ir.Value:
    """[batch, width], given states [batch, tokens, hidden] and a boolean mask."""
    op = builder.op
    pooled = attended
    if not readout.include_prompt:
        mask = builder.input("pooling_mask", ir.DataType.INT64, ["batch", "tokens"])
        pooled = op.And(attended, op.Cast(mask, to=ir.DataType.BOOL))
    parts = [pooling.pool(builder, mode, states, attended, pooled) for mode in readout.pooling]
    x = op.Concat(*parts, axis=1) if len(parts) > 1 else parts[0]
    return apply_steps(builder, readout.steps, x)


def apply_steps(builder: GraphBuilder, steps: Sequence[Step], x: ir.Value) -> ir.Value:
    for index, step in enumerate(steps):
        x = _apply(builder, step, x, f"readout.{index}")
    return x


def _apply(builder: GraphBuilder, step: Step, x: ir.Value, name: str) -> ir.Value:
    op = builder.op

    def constant(tensor: Tensor, role: str) -> ir.Value:
        return builder.initializer(tensor.lazy(), f"{name}.{role}")

    if isinstance(step, LayerNorm):
        gain, bias = constant(step.gain, "weight"), constant(step.bias, "bias")
        return op.LayerNormalization(x, gain, bias, axis=-1, epsilon=1e-5)
    if not isinstance(step, Dense):
        return unit_length(builder, x)
    y = op.MatMul(x, constant(step.weight.transposed(), "weight"))
    if step.bias:
        y = op.Add(y, constant(step.bias, "bias"))
    y = _activate(builder, step.activation, y)
    if step.projection:
        x = op.MatMul(x, constant(step.projection.transposed(), "residual"))
    return op.Add(y, x) if step.residual else y


def _activate(builder: GraphBuilder, activation: Activation, x: ir.Value) -> ir.Value:
    op = builder.op
    if activation == "GELU":
        return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, math.sqrt(2))), 1.0)), 0.5)
    if activation == "SiLU":
        return op.Mul(x, op.Sigmoid(x))
    return x if activation == "Identity" else getattr(op, activation.capitalize())(x)


def unit_length(builder: GraphBuilder, x: ir.Value) -> ir.Value:
    # Not LpNormalization, which ONNX Runtime 1.24 lacks at opset 23.
    return builder.op.Div(x, builder.op.Max(builder.op.ReduceL2(x, [-1]), 1e-12))
