"""From [batch, tokens, hidden] to [batch, hidden], on any padding. `attended` is a boolean mask."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import onnx_ir as ir
from onnxscript import GraphBuilder


def first_token(builder: GraphBuilder, states: ir.Value, attended: ir.Value) -> ir.Value:
    op = builder.op
    chosen = op.ArgMax(op.Cast(attended, to=ir.DataType.INT64), axis=1, keepdims=1)
    return op.GatherND(states, chosen, batch_dims=1)


def last_token(
    builder: GraphBuilder, states: ir.Value, attended: ir.Value, skipped: ir.Value | None = None
) -> ir.Value:
    """Each row's last attended token that is not `skipped`, or else its first."""
    op = builder.op
    rank = op.Range(0, op.Gather(op.Shape(attended), 1), 1)
    if skipped is not None:
        rank = op.Where(skipped, 0, rank)
    chosen = op.ArgMax(op.Where(attended, rank, -1), axis=1, keepdims=1)
    return op.GatherND(states, chosen, batch_dims=1)


def mean(builder: GraphBuilder, states: ir.Value, attended: ir.Value) -> ir.Value:
    op = builder.op
    return op.Div(*weighted_sum(builder, states, op.Cast(attended, to=ir.DataType.FLOAT)))


def weighted_sum(
    builder: GraphBuilder, states: ir.Value, weights: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """The sum over tokens, and that of the weights, which is kept above zero to divide by."""
    op = builder.op
    weights = op.Unsqueeze(weights, [2])
    total = op.ReduceSum(op.Mul(states, weights), [1], keepdims=0)
    return total, op.Max(op.ReduceSum(weights, [1], keepdims=0), 1e-9)
