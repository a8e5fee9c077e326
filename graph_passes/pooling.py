"""Recognising how a graph leaves its stream of tokens: by picking one for each row, or not."""

import dataclasses

import numpy as np
import onnx_ir as ir

from .constants import Array, dims
from .inputs import Feeds
from .probing import Probe, compile_part
from .rewriting import NotFusable, ancestors

# A probe's long row holds at most this many numbers.
PROBE_ELEMENTS = 2**22


@dataclasses.dataclass(frozen=True)
class Pooling:
    kind: str
    tokens: ir.Value
    pooled: ir.Value


def find_pooling(probe: Probe, stream: set[ir.Value]) -> Pooling | None:
    """The place through which all results pass as one token of each row, if there is one."""
    graph = probe.graph
    exits = ancestors(graph.outputs, stop_at=stream) & stream
    if len(exits) != 1:
        return None
    (tokens,) = exits
    batch, _, width = dims(tokens)
    for node in reversed(graph):
        pooled = node.outputs[0]
        if pooled.shape != (batch, width) or tokens in ancestors(graph.outputs, stop_at=[pooled]):
            continue
        if _is_standard(pooled, exits) and (kind := _picked_token(probe, tokens, pooled)):
            return Pooling(kind, tokens, pooled)
    return None


def check_ignores_padding(probe: Probe, stream: set[ir.Value]) -> None:
    """Raise if what follows the stream reads it at padding, where UnpackTokens gives zeros."""
    graph = probe.graph
    tail = ancestors(graph.outputs, stop_at=stream)
    exits = tail & stream
    read_by_ours = {
        x for value in tail - stream if (n := value.producer()) and n.domain for x in n.inputs
    }
    for result in tail - stream:
        if not (result.is_graph_output() or result in read_by_ours):
            continue
        if not _is_standard(result, exits) or probe.is_weight_free(result):
            continue
        run = compile_part(graph, [result], given=exits)
        for feeds in probe.inputs.probe_batches(long=2):
            attended = feeds[probe.inputs.mask] != 0
            noisy = {value: _noise(attended.shape, value) for value in exits}
            zeroed = {value: array * attended[..., None] for value, array in noisy.items()}
            (before,), (after,) = run(feeds | noisy), run(feeds | zeroed)
            if before.shape[:2] == attended.shape:
                before, after = before[attended], after[attended]
            if not np.array_equal(before, after, equal_nan=True):
                raise NotFusable("it pools neither the last token nor only attended ones", result)


def _is_standard(value: ir.Value, exits: set[ir.Value]) -> bool:
    nodes = [v.producer() for v in ancestors([value], stop_at=exits) - exits]
    return not any(node and node.domain for node in nodes)


def _picked_token(probe: Probe, tokens: ir.Value, pooled: ir.Value) -> str | None:
    inputs = probe.inputs
    kinds = ["last"] if inputs.pad_id is None else ["last_not_pad", "last"]
    run = compile_part(probe.graph, [pooled], given=[tokens])
    long = min(probe.max_length, PROBE_ELEMENTS // dims(tokens)[2])
    for feeds in inputs.probe_batches(long):
        attended = feeds[inputs.mask] != 0
        noise = _noise(attended.shape, tokens)
        (result,) = run(feeds | {tokens: noise})
        rows = np.arange(len(noise))
        # Given no pad id, transformers takes the last place even if it is padding. That result
        # means nothing, so there the mask decides.
        meaningless = ~attended[:, -1] & (result == noise[:, -1]).all(axis=-1)
        kinds = [
            kind
            for kind in kinds
            if (meaningless | (result == noise[rows, _last(probe, feeds, kind)]).all(axis=-1)).all()
        ]
    return kinds[0] if kinds else None


def _last(probe: Probe, feeds: Feeds, kind: str) -> Array:
    eligible = feeds[probe.inputs.mask] != 0
    if kind == "last_not_pad":
        eligible &= feeds[probe.inputs.ids] != probe.inputs.pad_id
    places: Array = (eligible * np.arange(eligible.shape[1])).argmax(axis=1)
    return places


def _noise(shape: tuple[int, ...], like: ir.Value) -> Array:
    """Of both signs and many magnitudes, so that any arithmetic or clipping shows."""
    normal = np.random.default_rng(0).standard_normal((*shape, dims(like)[2]), np.float32)
    noise: Array = np.sinh(8 * normal.clip(-4, 4))
    return noise
