"""What each fused operator computes, in standard ONNX. onnxscript runs these on numpy arrays.

They differ from the kernels in two ways: weights are plain [outputs, inputs] matrices, and the
plan shares no tokens, so that it need only hold each token's row.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript

op: Any = onnxscript.opset23
Tensor = Any

FLOAT, INT32, INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT32), int(ir.DataType.INT64)


def pack_tokens(
    ids: Tensor,
    mask: Tensor,
    positions: Tensor = None,
    *,
    pooling: str,
    pad_id: int = -1,
    **_: Any,  # The other attributes only refuse inputs, or save work.
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shape = op.Shape(ids)
    columns = op.Range(0, op.Gather(shape, 1), 1)
    if pooling != "none":  # A row with no attended token counts as the single token 0.
        empty = op.Equal(op.ReduceMax(mask, [1]), 0)
        ids = op.Where(empty, 0, ids)
        mask = op.Where(op.And(empty, op.Equal(columns, 0)), 1, mask)
    attended = op.Equal(mask, 1)
    positions = op.Expand(columns if positions is None else positions, shape)
    positions = op.Sub(positions, op.GatherElements(positions, op.ArgMax(mask, axis=1), axis=1))
    if pooling != "none":
        rank = op.Where(op.Equal(ids, pad_id), 0, columns) if pooling == "last_not_pad" else columns
        pooled = op.ArgMax(op.Where(attended, rank, -1), axis=1)
        attended = op.And(attended, op.LessOrEqual(columns, pooled))  # Later ones change nothing.

    kept = op.Reshape(attended, [-1])
    index = op.Reshape(op.CumSum(op.Cast(kept, to=INT64), 0, exclusive=1), shape)
    if pooling == "none":
        rows = op.Where(attended, index, -1)
    else:
        rows = op.GatherND(index, pooled, batch_dims=1)
    row = op.Expand(op.Unsqueeze(op.Range(0, op.Gather(shape, 0), 1), [1]), shape)
    plan = op.Cast(op.Compress(row, kept), to=INT32)
    return op.Compress(ids, kept), op.Compress(positions, kept), plan, rows


def rotary_table(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = op.Mul(op.Unsqueeze(op.Cast(positions, to=FLOAT), [1]), frequencies)
    return op.Concat(op.Cos(angles), op.Sin(angles), axis=1)


def qkv_projection(
    x: Tensor,
    gain: Tensor,
    weights: Tensor,
    rotary: Tensor,
    bias: Tensor = None,
    q_gain: Tensor = None,
    k_gain: Tensor = None,
    query_rows: Tensor = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    product = linear(rms_norm(x, gain, epsilon=epsilon), weights, bias)
    by_head = op.Reshape(product, [0, -1, head_dim])
    q, k, v = _split(by_head, [heads, kv_heads, kv_heads], axis=1)
    cos, sin = _split(op.Unsqueeze(rotary, [1]), [head_dim // 2] * 2, axis=2)

    def rotated(x: Tensor, gain: Tensor) -> Tensor:
        normed = x if gain is None else rms_norm(x, gain, epsilon=epsilon)
        low, high = _split(normed, [head_dim // 2] * 2, axis=2)
        return op.Concat(
            op.Sub(op.Mul(low, cos), op.Mul(high, sin)),
            op.Add(op.Mul(high, cos), op.Mul(low, sin)),
            axis=2,
        )

    q = op.Flatten(rotated(q, q_gain))
    kv = op.Flatten(op.Concat(rotated(k, k_gain), v, axis=1))
    return q if query_rows is None else op.Gather(q, query_rows), kv


def attention(
    q: Tensor,
    kv: Tensor,
    plan: Tensor,
    query_rows: Tensor = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    scale: float,
) -> Tensor:
    keys = op.Range(0, op.Size(plan), 1)
    queries = op.Unsqueeze(keys if query_rows is None else query_rows, [1])
    mask = op.And(op.Equal(op.Gather(plan, queries), plan), op.LessOrEqual(keys, queries))

    # As [kv_heads, heads of one group or 1, tokens, head_dim].
    q = op.Transpose(op.Reshape(q, [0, kv_heads, heads // kv_heads, head_dim]), perm=[1, 2, 0, 3])
    kv = op.Transpose(op.Reshape(kv, [0, 2 * kv_heads, 1, head_dim]), perm=[1, 2, 0, 3])
    k, v = _split(kv, [kv_heads] * 2, axis=0)
    scores = op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), scale)
    mixed = op.MatMul(op.Softmax(op.Where(mask, scores, float("-inf"))), v)
    return op.Flatten(op.Transpose(mixed, perm=[2, 0, 1, 3]))


def linear(x: Tensor, weights: Tensor, bias: Tensor = None, residual: Tensor = None) -> Tensor:
    product = op.Gemm(x, weights, bias, transB=1)
    return product if residual is None else op.Add(product, residual)


def gated_mlp(x: Tensor, gain: Tensor, gate_up: Tensor, down: Tensor, *, epsilon: float) -> Tensor:
    product = linear(rms_norm(x, gain, epsilon=epsilon), gate_up)
    halves = op.Reshape(product, [0, 2, -1])
    gate, up = op.Gather(halves, 0, axis=1), op.Gather(halves, 1, axis=1)
    return linear(op.Mul(op.Mul(gate, op.Sigmoid(gate)), up), down, None, x)


def rms_norm(x: Tensor, gain: Tensor, *, epsilon: float) -> Tensor:
    mean = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), gain)


def head(x: Tensor, weights: Tensor, bias: Tensor = None) -> Tensor:
    return linear(x, weights, bias)


def unpack_tokens(x: Tensor, rows: Tensor) -> Tensor:
    # Padding's index, -1, finds the row of zeros that is added at the end.
    return op.Gather(op.Pad(x, [0, 0, 1, 0]), rows)


def _split(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    ends = [sum(sizes[: count + 1]) for count in range(len(sizes))]
    return [op.Slice(x, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]


BODIES: dict[str, Callable[..., Any]] = {
    "PackTokens": pack_tokens,
    "RotaryTable": rotary_table,
    "QkvProjection": qkv_projection,
    "Attention": attention,
    "Linear": linear,
    "GatedMlp": gated_mlp,
    "RmsNorm": rms_norm,
    "Head": head,
    "UnpackTokens": unpack_tokens,
}
