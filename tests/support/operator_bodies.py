"""What each fused operator computes, in standard ONNX. onnxscript runs these on numpy arrays.

They differ from the kernels in two ways: weights are plain [outputs, inputs] matrices, and the
plan shares and repeats no tokens, so that it need only hold each token's row and column, whether it
is attended, and `causal`. Padding lies among the attended tokens, in the order of the cells.
The recurrent mixers are loops in NumPy, and only by themselves: `layers` has attention alone.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript

from onnxruntime_ep_amx import _native

op: Any = onnxscript.opset23
Tensor = Any

FLOAT, INT32, INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT32), int(ir.DataType.INT64)


def check_version(x: Tensor, *, version: int) -> Tensor:
    return op.Identity(x)


def pack_tokens(
    ids: Tensor,
    mask: Tensor,
    positions: Tensor = None,
    marks: Tensor = None,
    *,
    pooling: str,
    pad_id: int = -1,
    causal: int = 1,
    shows_padding: int = 0,
    pooled_place: str | None = None,
    **_: Any,  # The other attributes only refuse inputs, or save work.
) -> tuple[Tensor, ...]:
    shape = op.Shape(ids)
    columns = op.Range(0, op.Gather(shape, 1), 1)
    picks_one = pooling not in ("none", "marked")
    if picks_one and not pooled_place:  # A row with no attended token counts as the single token 0.
        empty = op.Equal(op.ReduceMax(mask, [1]), 0)
        ids = op.Where(empty, 0, ids)
        mask = op.Where(op.And(empty, op.Equal(columns, 0)), 1, mask)
    attended = op.Equal(mask, 1)
    positions = op.Expand(columns if positions is None else positions, shape)
    positions = op.Sub(positions, op.GatherElements(positions, op.ArgMax(mask, axis=1), axis=1))
    computed = op.Or(attended, bool(shows_padding or pooled_place))
    if picks_one:
        rank = op.Where(op.Equal(ids, pad_id), 0, columns) if pooling == "last_not_pad" else columns
        first = op.Cast(computed, to=INT64)
        pooled = op.ArgMax(first if pooling == "first" else op.Where(computed, rank, -1), axis=1)
        if pooled_place == "counted":
            pooled = op.Sub(op.ReduceSum(mask, [1]), 1)
        if causal and not pooled_place:  # Later tokens change nothing.
            computed = op.And(computed, op.LessOrEqual(columns, pooled))

    kept = op.Reshape(computed, [-1])
    index = op.Reshape(op.CumSum(op.Cast(kept, to=INT64), 0, exclusive=1), shape)
    if pooling == "none":
        rows = op.Where(computed, index, -1)
    elif pooling == "marked":
        rows = op.Compress(index, op.Reshape(op.Equal(marks, 1), [-1]))
    else:
        rows = op.GatherND(index, pooled, batch_dims=1)
    cells = op.Compress(op.Range(0, op.Size(ids), 1), kept)
    length = op.Gather(shape, 1)
    parts = op.Div(cells, length), op.Mod(cells, length), op.Compress(mask, kept)
    plan = op.Cast(op.Concat(*parts, op.Add(op.Mul(cells, 0), causal), axis=0), to=INT32)
    return op.Compress(ids, kept), op.Compress(positions, kept), plan, rows, cells


def embedding(tokens: Tensor, weights: Tensor) -> Tensor:
    return op.Gather(weights, tokens)


def rotary_table(positions: Tensor, frequencies: Tensor) -> Tensor:
    angles = op.Mul(op.Unsqueeze(op.Cast(positions, to=FLOAT), [1]), frequencies)
    return op.Concat(op.Cos(angles), op.Sin(angles), axis=1)


def qkv_projection(
    x: Tensor,
    gain: Tensor,
    weights: Tensor,
    rotary: Tensor = None,
    bias: Tensor = None,
    q_gain: Tensor = None,
    k_gain: Tensor = None,
    query_rows: Tensor = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    epsilon: float = 0.0,
) -> tuple[Tensor, Tensor]:
    by_head = op.Reshape(linear(_normed(x, gain, epsilon), weights, bias), [0, -1, head_dim])
    q, k, v = _split(by_head, [heads, kv_heads, kv_heads], axis=1)

    def rotated(x: Tensor, gain: Tensor) -> Tensor:
        normed = _normed(x, gain, epsilon)
        if rotary is None:
            return normed
        cos, sin = _split(op.Unsqueeze(rotary, [1]), [head_dim // 2] * 2, axis=2)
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
    buckets: Tensor = None,
    bucket_bias: Tensor = None,
    bucket_keys: Tensor = None,
    bucket_queries: Tensor = None,
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    scale: float,
    window: int = 2**31,
    padding_sees_keys: int = 1,
    keyless: str = "zeros",
) -> Tensor:
    lists = op.Reshape(op.Cast(plan, to=INT64), [4, -1])
    rows, columns, mask, causal = _split(lists, [1] * 4, axis=0)

    def of_queries(x: Tensor) -> Tensor:
        return op.Transpose(x if query_rows is None else op.Gather(x, query_rows, axis=1))

    distance = op.Sub(columns, of_queries(columns))
    near = op.And(op.Less(op.Abs(distance), window), op.LessOrEqual(op.Mul(distance, causal), 0))
    in_row, attended = op.Equal(rows, of_queries(rows)), op.Equal(mask, 1)
    looks = op.Or(of_queries(attended), bool(padding_sees_keys))
    seen = op.And(op.And(in_row, near), op.And(attended, looks))
    sees_a_key = op.ReduceMax(seen, [1])
    seen = op.Or(seen, op.And(in_row, op.Not(sees_a_key)))
    has_scores = op.Unsqueeze(op.Or(sees_a_key, keyless == "softmax"), [2])

    # In the equations, q and k count queries and keys, h heads and c channels.
    q = op.Reshape(q, [0, heads, head_dim])
    groups = [head * kv_heads // heads for head in range(heads)]
    halves = _split(op.Reshape(kv, [0, -1, head_dim]), [kv_heads] * 2, axis=1)
    k, v = (op.Gather(half, groups, axis=1) for half in halves)
    scores = op.Einsum(q, k, equation="qhc,khc->qkh")
    if buckets is not None:
        reach = op.Div(op.Size(buckets), 2)
        bucket = op.Gather(buckets, op.Add(op.Clip(distance, op.Neg(reach), reach), reach))
    for x, table, axis in ((q, bucket_keys, "q"), (k, bucket_queries, "k")):
        if table is not None:
            pairs = op.Gather(op.Reshape(table, [0, heads, head_dim]), bucket)
            scores = op.Add(scores, op.Einsum(x, pairs, equation=f"{axis}hc,qkhc->qkh"))
    scores = op.Mul(scores, scale)
    if bucket_bias is not None:
        scores = op.Add(scores, op.Gather(bucket_bias, bucket))
    scores = op.Where(op.Unsqueeze(seen, [2]), op.Where(has_scores, scores, 0.0), float("-inf"))
    weights = op.Where(op.Or(has_scores, keyless == "mean"), op.Softmax(scores, axis=1), 0.0)
    return op.Flatten(op.Einsum(weights, v, equation="qkh,khc->qhc"))


def _of_each_row(x: Tensor, plan: Tensor, mix: Callable[[Tensor], Tensor]) -> Tensor:
    """`mix` gets a row's places, with zeros for those that are not attended."""
    rows, columns, mask, _ = plan.reshape(4, -1)
    places = np.zeros((rows.max() + 1, columns.max() + 1, x.shape[1]), x.dtype)
    places[rows, columns] = x * mask[:, None]
    return op.Identity(np.float32([mix(row) for row in places])[rows, columns])


def _convolved(x: Tensor, taps: Tensor) -> Tensor:
    before = np.pad(x, [(len(taps) - 1, 0), (0, 0)])
    return sum(tap * before[index:][: len(x)] for index, tap in enumerate(taps))


def short_convolution(x: Tensor, plan: Tensor, taps: Tensor, **_: int) -> Tensor:
    def mix(row: Tensor) -> Tensor:
        b, c, x = np.split(row, 3, axis=1)
        return c * _convolved(b * x, taps)

    return _of_each_row(x, plan, mix)


def gated_delta_rule(
    x: Tensor,
    plan: Tensor,
    taps: Tensor,
    rates: Tensor,
    step_bias: Tensor,
    gain: Tensor,
    *,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    epsilon: float,
    **_: int,
) -> Tensor:
    def sigmoid(x: Tensor) -> Tensor:
        return 1 / (1 + np.exp(-x))

    def unit(x: Tensor) -> Tensor:
        x = x.reshape(key_heads, 1, key_dim).repeat(value_heads // key_heads, axis=0)
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    def mix(row: Tensor) -> Tensor:
        ends = taps.shape[1] + value_heads * np.arange(3)
        qkv, strengths, steps, gates = np.split(row, ends, axis=1)
        qkv, decays = _convolved(qkv, taps), (1 + np.exp(steps + step_bias)) ** -rates
        matrices, results = np.zeros((value_heads, key_dim, value_dim)), []
        for token, strength, decay in zip(qkv * sigmoid(qkv), strengths, decays, strict=True):
            q, k, v = np.split(token, key_heads * key_dim * np.arange(1, 3))
            matrices *= decay[:, None, None]
            error = v.reshape(value_heads, 1, value_dim) - unit(k) @ matrices
            matrices += unit(k).swapaxes(1, 2) * sigmoid(strength)[:, None, None] * error
            y = unit(q) @ matrices / np.sqrt(key_dim)
            results.append(y / np.sqrt((y * y).mean(-1, keepdims=True) + epsilon) * gain)
        return np.reshape(results, gates.shape) * gates * sigmoid(gates)

    return _of_each_row(x, plan, mix)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": op.Relu,
    "gelu": op.Gelu,
    "gelu_tanh": lambda x: op.Gelu(x, approximate="tanh"),
    "silu": lambda x: op.Mul(x, op.Sigmoid(x)),
    "tanh": op.Tanh,
}


def linear(
    x: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    residual: Tensor = None,
    *,
    activation: str = "none",
) -> Tensor:
    y = ACTIVATIONS[activation](op.Gemm(x, weights, bias, transB=1))
    return y if residual is None else op.Add(y, residual)


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    gain: Tensor = None,
    up_bias: Tensor = None,
    down_bias: Tensor = None,
    residual: Tensor = None,
    *,
    activation: str,
    epsilon: float = 0.0,
) -> Tensor:
    wide, width = linear(_normed(x, gain, epsilon), up, up_bias), down.shape[1]
    if up.shape[0] == width:
        hidden = ACTIVATIONS[activation](wide)
    else:
        gate, rest = _split(wide, [width] * 2, axis=1)
        hidden = op.Mul(ACTIVATIONS[activation](gate), rest)
    return linear(hidden, down, down_bias, residual)


def gated_mlp(x: Tensor, gain: Tensor, gate_up: Tensor, down: Tensor, *, epsilon: float) -> Tensor:
    return mlp(x, gate_up, down, gain, residual=x, activation="silu", epsilon=epsilon)


def layers(
    x: Tensor,
    plan: Tensor,
    query_rows: Tensor,
    final_gain: Tensor,
    final_bias: Tensor,
    *tensors: Tensor,
    operands: list[int],
    windows: list[int],
    activation: str = "none",
    epsilon: float = 0.0,
    layer_norm: int = 0,
    post_norm: int = 0,
    **settings: Any,
) -> Tensor:
    def normed(x: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        if layer_norm and gain is not None:
            return BODIES["LayerNorm"](x, gain, bias, epsilon=epsilon)
        return _normed(x, gain, epsilon)

    heads = {name: settings[name] for name in ("heads", "kv_heads", "head_dim")}
    given = (tensors[place] if place >= 0 else None for place in operands)
    for index, window in enumerate(windows):
        w = SimpleNamespace(**{name: next(given) for name, *_ in _native.LAYER_INPUTS})
        rows = query_rows if index == len(windows) - 1 else None
        n = normed(x, w.attention_gain, w.attention_bias)
        extras = w.rotary, w.qkv_bias, w.q_gain, w.k_gain, rows
        q, kv = qkv_projection(n, None, w.qkv, *extras, epsilon=epsilon, **heads)
        tables = w.buckets, w.bucket_bias, w.bucket_keys, w.bucket_queries
        y = attention(q, kv, plan, rows, *tables, window=window or 2**31, **settings)
        y = _normed(linear(y, w.output, w.output_bias), w.attention_result_gain, epsilon)
        x = n if post_norm else x
        x = op.Add(x if rows is None else op.Gather(x, rows), y)

        n = normed(x, w.mlp_gain, w.mlp_bias)
        y = mlp(n, w.up, w.down, None, w.up_bias, w.down_bias, activation=activation)
        x = op.Add(n if post_norm else x, _normed(y, w.mlp_result_gain, epsilon))
    return normed(x, final_gain, final_bias)


def layer_norm(x: Tensor, gain: Tensor, bias: Tensor = None, *, epsilon: float) -> Tensor:
    y = rms_norm(op.Sub(x, op.ReduceMean(x, [-1])), gain, epsilon=epsilon)
    return y if bias is None else op.Add(y, bias)


def rms_norm(x: Tensor, gain: Tensor, *, epsilon: float) -> Tensor:
    mean = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), gain)


def head(x: Tensor, weights: Tensor, bias: Tensor = None, *, activation: str = "none") -> Tensor:
    return linear(x, weights, bias, activation=activation)


def sparse_head(
    x: Tensor,
    rows: Tensor,
    weights: Tensor,
    bias: Tensor = None,
    *,
    logarithms: int,
    pooling: str = "max",
) -> Tensor:
    y = linear(x, weights, bias, activation="relu")
    for _ in range(logarithms):
        y = op.Log(op.Add(y, 1.0))
    pool = op.ReduceMax if pooling == "max" else op.ReduceSum
    return pool(unpack_tokens(y, rows), [1], keepdims=0)


def sum_tokens(x: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return op.ReduceSum(op.Mul(unpack_tokens(x, rows), op.Unsqueeze(weights, [2])), [1], keepdims=0)


def unpack_tokens(x: Tensor, rows: Tensor) -> Tensor:
    # Padding's index, -1, finds the row of zeros that is added at the end.
    return op.Gather(op.Pad(x, [0, 0, 1, 0]), rows)


def _normed(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return x if gain is None else rms_norm(x, gain, epsilon=epsilon)


def _split(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    ends = [sum(sizes[: count + 1]) for count in range(len(sizes))]
    return [op.Slice(x, [end - size], [end], [axis]) for size, end in zip(sizes, ends, strict=True)]


BODIES: dict[str, Callable[..., Any]] = {
    "CheckVersion": check_version,
    "PackTokens": pack_tokens,
    "Embedding": embedding,
    "RotaryTable": rotary_table,
    "Layers": layers,
    "QkvProjection": qkv_projection,
    "Attention": attention,
    "ShortConvolution": short_convolution,
    "GatedDeltaRule": gated_delta_rule,
    "Linear": linear,
    "Mlp": mlp,
    "GatedMlp": gated_mlp,
    "RmsNorm": rms_norm,
    "LayerNorm": layer_norm,
    "Head": head,
    "SparseHead": sparse_head,
    "SumTokens": sum_tokens,
    "UnpackTokens": unpack_tokens,
}
