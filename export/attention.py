"""Attention in the standard graph, with the masks and tables that its layers share."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxruntime_ep_amx.export.architecture import Layer, RelativePositions
from onnxruntime_ep_amx.export.modules import Modules
from onnxruntime_ep_amx.export.rotary import Rotary
from onnxruntime_ep_amx.export.tensors import Floats, Tensor

HIDDEN_SCORE = float(np.finfo(np.float32).min)
# No graph that holds a score for each pair of tokens could run a longer row.
FARTHEST = 2**17


class Attention:
    def __init__(self, modules: Modules, attended: ir.Value, columns: ir.Value) -> None:
        self.modules, self.op, self.attended, self.columns = modules, modules.op, attended, columns
        self.architecture = modules.checkpoint.architecture
        # [query, key]
        self.distances = self.op.Sub(columns, self.op.Unsqueeze(columns, [1]))
        # These add their nodes once, for the first layer that needs them.
        self.mask = functools.cache(self._mask)
        self.angles = functools.cache(self._angles)
        self.buckets = functools.cache(self._buckets)
        self.biased_mask = functools.cache(self._biased_mask)
        self.alibi_mask = functools.cache(self._alibi_mask)
        self.over_whole_head = functools.cache(Rotary.over_whole_head)
        self.rotary_tables = 0

    def __call__(self, x: ir.Value, scope: str, layer: Layer) -> ir.Value:
        op, modules, model = self.op, self.modules, self.architecture
        size, width = model.head_dim, model.heads * model.head_dim
        rotary = layer.rotary
        if rotary and model.attention_gate:
            rotary, order, factors = self.over_whole_head(rotary, size)
            heads = self._gated_heads(x, scope, order, factors)
        else:
            heads = self._heads(x, scope)
        q, k, v = (op.Transpose(y, perm=[0, 2, 1, 3]) for y in heads)

        scale = (model.score_divisor or size) ** -0.5
        if rotary:
            q, k = (op.RotaryEmbedding(y, *self.angles(rotary)) for y in (q, k))
            scale *= rotary.magnitude**2
        if model.alibi_slopes:
            mask = self.alibi_mask(layer.window)
        elif model.relative is None:
            mask = self.mask(layer.window)
        elif model.relative.is_bias:
            mask = self.biased_mask(model.relative, layer.window)
        else:
            scores = op.Mul(self._relative_scores(model.relative, q, k, scope), scale)
            mask = op.Where(self.mask(layer.window), scores, HIDDEN_SCORE)

        y = op.Attention(q, k, v, mask, scale=scale)
        y = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width])
        if model.attention_gate:
            rows = _of_each_head(model.heads, 2 * size, np.arange(size, 2 * size))
            name = scope + model.names.qkv[0]
            y = op.Mul(
                y, op.Sigmoid(modules.some_outputs(x, name, 2 * width, model.qkv_bias, rows))
            )
        return modules.linear(
            y, scope + model.names.attention_output, width, model.hidden, model.output_bias
        )

    def _heads(self, x: ir.Value, scope: str) -> Iterator[ir.Value]:
        """Q, K and V as [batch, tokens, heads, head_dim], after their norms."""
        modules, model = self.modules, self.architecture
        names, size = model.names, model.head_dim
        counts = model.heads, model.kv_heads, model.kv_heads
        widths = [count * size for count in counts]
        projected = modules.linears(x, scope, names.qkv, model.hidden, widths, model.qkv_bias)
        for index, name in enumerate(names.joint_qk_norms or ()):
            projected[index] = modules.norm(projected[index], name, scope, widths[index])
        norms = (*(names.qk_norms or (None, None)), None)
        for y, count, norm in zip(projected, counts, norms, strict=True):
            yield modules.norm(self.op.Reshape(y, [0, 0, count, size]), norm, scope, size)

    def _gated_heads(
        self, x: ir.Value, scope: str, order: NDArray[np.intp], factors: Floats
    ) -> Iterator[ir.Value]:
        """The same without the gates, and with the channels of Q and K in `order`, by `factors`."""
        modules, model = self.modules, self.architecture
        names, size = model.names, model.head_dim
        parts = (
            (model.heads, 2 * size, order),
            (model.kv_heads, size, order),
            (model.kv_heads, size, np.arange(size)),
        )
        norms = (*(names.qk_norms or ()), None)
        for name, norm, (count, stride, channels) in zip(names.qkv, norms, parts, strict=True):
            rows = _of_each_head(count, stride, channels)
            y = modules.some_outputs(x, scope + name, count * stride, model.qkv_bias, rows)
            y = self.op.Reshape(y, [0, 0, count, size])
            yield modules.norm(y, norm, scope, size, lambda gain: gain[order] * factors)

    def _mask(self, window: int | None) -> ir.Value:
        """[batch, 1, query, key]. ONNX Runtime does not broadcast it over the queries."""
        op = self.op
        mask = op.Unsqueeze(self.attended, [1, 2])
        if self.architecture.causal:
            mask = op.And(op.LessOrEqual(self.distances, 0), mask)
        if window:
            mask = op.And(op.Less(op.Abs(self.distances), window), mask)
        return (
            mask
            if self.architecture.causal or window
            else op.Expand(mask, op.Shape(self.distances))
        )

    def _angles(self, rotary: Rotary) -> tuple[ir.Value, ir.Value]:
        """Their cosines and sines, which ONNX Runtime does not broadcast over the batch."""
        op = self.op
        self.rotary_tables += 1
        frequencies = op.initializer(
            ir.tensor(rotary.frequencies), f"rotary_frequencies.{self.rotary_tables}"
        )
        positions = op.Expand(op.Cast(self.columns, to=ir.DataType.FLOAT), op.Shape(self.attended))
        angles = op.Mul(op.Unsqueeze(positions, [2]), frequencies)
        return op.Cos(angles), op.Sin(angles)

    def _buckets(self, relative: RelativePositions) -> ir.Value:
        """[query, key], from a table that ends where the buckets stop changing."""
        op, distances = self.op, np.arange(-FARTHEST, FARTHEST + 1)
        changes = np.flatnonzero(np.diff(relative.buckets(distances)))
        reach = int(max(-distances[changes[0]], distances[changes[-1] + 1]))
        table = op.initializer(ir.tensor(relative.buckets(np.arange(-reach, reach + 1))), "buckets")
        return op.Gather(table, op.Add(op.Clip(self.distances, -reach, reach), reach))

    def _biased_mask(self, relative: RelativePositions, window: int | None) -> ir.Value:
        op = self.op
        table = self.modules.parameter(
            f"{relative.table}.weight", relative.count, self.architecture.heads
        )
        bias = op.Transpose(op.Gather(table, self.buckets(relative)), perm=[2, 0, 1])
        return op.Where(self.mask(window), bias, HIDDEN_SCORE)

    def _alibi_mask(self, window: int | None) -> ir.Value:
        op, slopes = self.op, np.array(self.architecture.alibi_slopes, np.float32)
        falls = op.initializer(ir.tensor(-slopes[:, None, None]), "alibi_slopes")
        bias = op.Mul(op.Cast(op.Abs(self.distances), to=ir.DataType.FLOAT), falls)
        return op.Where(self.mask(window), bias, HIDDEN_SCORE)

    def _relative_scores(
        self, relative: RelativePositions, q: ir.Value, k: ir.Value, scope: str
    ) -> ir.Value:
        """Each query with its bucket's key, plus each key with its bucket's query."""
        op, terms = self.op, []
        shape = op.Concat(op.Shape(q, end=2), op.Shape(self.distances), axis=0)
        buckets = op.Expand(self.buckets(relative), shape)
        if relative.keys:
            keys = self._projected(relative, scope + relative.keys, (1, 2, 0))
            terms.append(op.GatherElements(op.MatMul(q, keys), buckets, axis=3))
        if relative.queries:
            queries = self._projected(relative, scope + relative.queries, (1, 0, 2))
            scores = op.MatMul(queries, op.Transpose(k, perm=[0, 1, 3, 2]))
            terms.append(op.GatherElements(scores, buckets, axis=2))
        return functools.reduce(op.Add, terms)

    def _projected(self, relative: RelativePositions, name: str, axes: tuple[int, ...]) -> ir.Value:
        """The table through a layer's module: [bucket, head, channel], transposed by `axes`."""
        model, take = self.architecture, self.modules.checkpoint.take
        shape, width = (relative.count, model.heads, model.head_dim), model.heads * model.head_dim
        table = take(f"{relative.table}.weight", relative.count, model.hidden)
        weights, bias = take(f"{name}.weight", width, model.hidden), take(f"{name}.bias", width)
        norm = [
            take(f"{relative.norm}.{part}", model.hidden)
            for part in ("weight", "bias")
            if relative.norm
        ]

        def read() -> Floats:
            states = table.read().astype(np.float64)
            if norm:
                states -= states.mean(axis=1, keepdims=True)
                states /= np.sqrt(states.var(axis=1, keepdims=True) + model.norm.epsilon)
                states = states * norm[0].read() + norm[1].read()
            projected = states @ weights.read().T + bias.read()
            return np.ascontiguousarray(projected.reshape(shape).transpose(axes), np.float32)

        return self.modules.constant(
            f"{name}.relative", Tensor(tuple(shape[axis] for axis in axes), read)
        )


def _of_each_head(heads: int, stride: int, channels: NDArray[np.intp]) -> NDArray[np.intp]:
    return (stride * np.arange(heads)[:, None] + channels).ravel()
