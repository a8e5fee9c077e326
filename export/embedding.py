"""An embedder's readout: from the final hidden states to one vector for each row.

`optimize` appends it to other exporters' graphs too, so it needs no opset newer than 18.
"""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import math

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export import pooling
from onnxruntime_ep_amx.export.describing.chain import (
    UNIT_OUTPUT,
    Activation,
    Dense,
    LayerNorm,
    Pooling,
    Step,
)
from onnxruntime_ep_amx.export.heads import Head
from onnxruntime_ep_amx.export.tensors import Tensor

FLOAT = ir.DataType.FLOAT


def add_readout(builder: GraphBuilder, states: ir.Value, attended: ir.Value, head: Head) -> None:
    """Add the graph's outputs, given states [batch, tokens, hidden] and a boolean mask."""
    op, readout = builder.op, head.readout
    assert readout
    pooled = attended
    if not readout.include_prompt:
        mask = builder.input("pooling_mask", ir.DataType.INT64, ["batch", "tokens"])
        pooled = op.And(attended, op.Cast(mask, to=ir.DataType.BOOL))
    parts = [_pool(builder, mode, states, attended, pooled) for mode in readout.pooling]
    x = op.Concat(*parts, axis=1) if len(parts) > 1 else parts[0]
    for index, step in enumerate(readout.steps):
        x = _apply(builder, step, x, f"readout.{index}")

    outputs = {readout.output if head.task == "embed" else "logits": x}
    if head.task == "embed" and UNIT_OUTPUT not in outputs:
        outputs = {UNIT_OUTPUT: _unit_length(builder, x)} | outputs
    for name, output in outputs.items():
        output.dtype, output.shape = FLOAT, ir.Shape(["batch", readout.width])
        builder.add_output(output, name)


def _pool(
    builder: GraphBuilder, mode: Pooling, states: ir.Value, attended: ir.Value, pooled: ir.Value
) -> ir.Value:
    op = builder.op
    if mode == "cls":
        return pooling.first_token(builder, states, pooled)
    if mode == "lasttoken":
        return pooling.last_token(builder, states, pooled)
    if mode == "mean":
        return pooling.mean(builder, states, pooled)
    if mode == "max":
        # Low enough to lose to any state, and with a square that is finite.
        hidden = op.Where(op.Unsqueeze(pooled, [2]), states, -1e9)
        return op.ReduceMax(hidden, [1], keepdims=0)
    weights = op.Cast(pooled, to=FLOAT)
    if mode == "weightedmean":  # By position, which counts from 1 at the first attended token.
        begun = op.Min(op.CumSum(op.Cast(attended, to=FLOAT), 1), 1.0)
        weights = op.Mul(weights, op.CumSum(begun, 1))
    total, count = pooling.weighted_sum(builder, states, weights)
    return op.Div(total, count if mode == "weightedmean" else op.Sqrt(count))


def _apply(builder: GraphBuilder, step: Step, x: ir.Value, name: str) -> ir.Value:
    op = builder.op

    def constant(tensor: Tensor, role: str) -> ir.Value:
        return builder.initializer(tensor.lazy(), f"{name}.{role}")

    if isinstance(step, LayerNorm):
        gain, bias = constant(step.gain, "weight"), constant(step.bias, "bias")
        return op.LayerNormalization(x, gain, bias, axis=-1, epsilon=1e-5)
    if not isinstance(step, Dense):
        return _unit_length(builder, x)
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


def _unit_length(builder: GraphBuilder, x: ir.Value) -> ir.Value:
    # Not LpNormalization, which ONNX Runtime 1.24 lacks at opset 23.
    return builder.op.Div(x, builder.op.Max(builder.op.ReduceL2(x, [1]), 1e-12))
