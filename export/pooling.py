"""From [batch, tokens, hidden] to [batch, hidden], on any padding. `attended` is a boolean mask."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

from typing import Literal

import onnx_ir as ir
from onnxscript import GraphBuilder

# By their names in sentence-transformers.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

FLOAT = ir.DataType.FLOAT


def pool(
    builder: GraphBuilder,
    mode: PoolingMode,
    states: ir.Value,
    attended: ir.Value,
    pooled: ir.Value | None = None,
) -> ir.Value:
    """Over the tokens of the mask `pooled`, which are all that are attended unless it is given."""
    op, pooled = builder.op, attended if pooled is None else pooled
    if mode == "cls":
        chosen = op.ArgMax(op.Cast(pooled, to=ir.DataType.INT64), axis=1, keepdims=1)
        return op.GatherND(states, chosen, batch_dims=1)
    if mode == "lasttoken":
        return last_token(builder, states, pooled)
    if mode == "max":
        # Low enough to lose to any state, and with a square that is finite.
        hidden = op.Where(op.Unsqueeze(pooled, [2]), states, -1e9)
        return op.ReduceMax(hidden, [1], keepdims=0)
    weights = op.Cast(pooled, to=FLOAT)
    if mode == "weightedmean":  # By position, which counts from 1 at the first attended token.
        begun = op.Min(op.CumSum(op.Cast(attended, to=FLOAT), 1), 1.0)
        weights = op.Mul(weights, op.CumSum(begun, 1))
    weights = op.Unsqueeze(weights, [2])
    total = op.ReduceSum(op.Mul(states, weights), [1], keepdims=0)
    count = op.Max(op.ReduceSum(weights, [1], keepdims=0), 1e-9)
    return op.Div(total, op.Sqrt(count) if mode == "mean_sqrt_len_tokens" else count)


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
