"""The arithmetic and the traffic of each kind of operator, from the shapes in a profile."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.graph_passes.weight_packing import WEIGHT_FORMATS
from onnxruntime_ep_amx.running.provider import PROVIDER

CLAIMED = "MatMul, Gemm"  # A claimed GEMM's own name is a hash.

_HOLD_OTHER_NODES = {"If", "Loop", "Scan"}
_MOVE_NOTHING = {
    "CheckVersion",
    "Flatten",
    "Identity",
    "Reshape",
    "Shape",
    "Size",
    "Squeeze",
    "Unsqueeze",
}
_READ_A_PART = {"Embedding", "Gather", "GatherElements", "GatherND", "Slice"}
_ONLY_COPY = {"Concat", "Expand", "PackTokens", "Split", "Tile", "Transpose", "UnpackTokens"}
_ATTENTION = {"Attention", "GroupQueryAttention", "MultiHeadAttention"}


@dataclass
class Cost:
    calls: int = 0
    seconds: float = 0
    operations: float = 0
    bytes: float = 0


@dataclass(frozen=True)
class AttentionMask:
    causal: bool = True
    window: int | None = None

    def mean_keys(self, tokens: int, pooled: bool) -> float:
        """The keys that a query sees. A pooled one is last if causal, and else at either end."""
        reach = min(self.window or tokens, tokens)
        if pooled:
            return reach
        up_to_itself = reach - reach * (reach - 1) / (2 * tokens)
        return up_to_itself if self.causal else 2 * up_to_itself - 1


@dataclass(frozen=True)
class Layer:
    """One of a Layers node. Its GEMMs have so many multiply-adds for a token, or for a query."""

    mask: AttentionMask
    query_width: int
    per_token: int
    per_query: int

    def operations(self, rows: int, queries: int, tokens: int) -> float:
        keys = self.mask.mean_keys(tokens, pooled=queries < rows)
        return 2 * (
            rows * self.per_token + queries * (self.per_query + 2 * self.query_width * keys)
        )


def total_costs(
    events: Iterable[dict[str, Any]],
    tokens: int,
    depths: Mapping[int, int],
    masks: Mapping[str, AttentionMask],
    stacks: Mapping[str, Sequence[Layer]],
) -> dict[tuple[str, str], Cost]:
    """By provider and operator. `depths` maps a packed matrix's bytes to its inputs."""
    costs: dict[tuple[str, str], Cost] = defaultdict(Cost)
    for event in events:
        node = event["name"].removesuffix("_kernel_time")
        call = _Call(event["args"], masks.get(node, AttentionMask()), stacks.get(node, ()))
        if call.operator not in _HOLD_OTHER_NODES:
            cost = costs[call.provider, call.operator]
            cost.calls += 1
            cost.seconds += event["dur"] / 1e6
            cost.operations += call.operations(tokens, depths)
            cost.bytes += call.bytes()
    return costs


def _shapes(tensors: list[dict[str, list[int]]]) -> list[list[int]]:
    """A profile lists each shape under its type, and nothing for a value that is no tensor."""
    return [shape for typed in tensors for shape in typed.values()] or [[0]]


class _Call:
    def __init__(
        self, record: dict[str, Any], mask: AttentionMask, layers: Sequence[Layer]
    ) -> None:
        self.mask, self.layers = mask, layers
        self.provider: str = record["provider"]
        self.operator: str = record["op_name"]
        if self.operator.startswith(PROVIDER):
            self.operator = CLAIMED
        self.inputs = _shapes(record["input_type_shape"])
        self.outputs = _shapes(record["output_type_shape"])
        if self.operator == CLAIMED and len(self.inputs) == 2:  # Keep x, and not the residual.
            self.inputs = [max(self.inputs, key=lambda shape: shape[-1] != self.outputs[0][-1])]
        self.read = int(record["activation_size"]) + int(record["parameter_size"])
        self.written = int(record["output_size"])

    def operations(self, tokens: int, depths: Mapping[int, int]) -> float:
        """Two for each multiply-add of a GEMM, and otherwise one for each result."""
        results = sum(map(prod, self.outputs))
        if self.operator in _MOVE_NOTHING | _READ_A_PART | _ONLY_COPY:
            return 0
        if self._is_gemm() or self.operator in ("Head", "Linear", "QkvProjection"):
            return 2 * results * self._depth()
        if self.operator == "SparseHead":
            return 2 * prod(self.inputs[0]) * self.outputs[0][-1]
        if self.layers:
            (rows, _), (queries, _), (*others, last) = self.inputs[0], self.outputs[0], self.layers
            before = sum(layer.operations(rows, rows, tokens) for layer in others)
            return before + last.operations(rows, queries, tokens)
        if self.operator == "GatedMlp":
            *_, (down_bytes,) = self.inputs
            return 3 * 2 * results * depths[down_bytes]
        if self.operator == "Mlp":
            (_, hidden), (up_bytes,), (down_bytes,), *_ = self.inputs
            width = depths[down_bytes]
            gated = [_native.packed_size(2 * width, hidden, each, True) for each in WEIGHT_FORMATS]
            return (3 if up_bytes in gated else 2) * 2 * results * width
        if self.operator in _ATTENTION:
            return self._attention(tokens)
        if self.operator in ("Conv", "FusedConv") and len(self.inputs) > 1:
            return 2 * results * prod(self.inputs[1][1:])
        return results

    def bytes(self) -> float:
        """The least that it must read and write."""
        if self.operator in _MOVE_NOTHING:
            return 0
        if self.operator in _READ_A_PART:
            return 2 * self.written
        return self.read + self._hidden_weight_bytes() + self.written

    def _is_gemm(self) -> bool:
        return "MatMul" in self.operator or "Gemm" in self.operator

    def _depth(self) -> int:
        x, y = self.inputs[0], self.outputs[0]
        transposed = self._is_gemm() and len(x) == len(y) > 1 and x[-2] != y[-2]
        return x[-2] if transposed else x[-1]

    def _attention(self, tokens: int) -> float:
        x, results = self.inputs[0], prod(self.outputs[0])
        if self.provider == PROVIDER:
            return 4 * results * self.mask.mean_keys(tokens, pooled=x[0] < self.inputs[1][0])
        projects = self.operator == "Attention" and not self._has_second_matrix(rank=3)
        return 4 * results * x[-2] + (6 * results * x[-1] if projects else 0)

    def _has_second_matrix(self, rank: int = 2) -> bool:
        return len(self.inputs) > 1 and len(self.inputs[1]) >= rank

    def _hidden_weight_bytes(self) -> int:
        """A profile leaves out the weights that a provider has packed for itself."""
        if not self._is_gemm() or self._has_second_matrix():
            return 0
        outputs, inputs = sum((shape or [1])[-1] for shape in self.outputs), self._depth()
        if self.operator == CLAIMED:
            return _native.packed_size(outputs, inputs, "bf16")
        in_fp32 = self.operator in ("FusedGemm", "FusedMatMul", "Gemm", "MatMul")
        return outputs * inputs * (4 if in_fp32 else 1)
