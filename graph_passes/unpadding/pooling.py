"""Recognising how a graph makes one vector of a row's tokens: by picking one, or by a sum."""

import dataclasses

import numpy as np
import onnx_ir as ir

from ..constants import Array, dims, integers
from ..inputs import Feeds, Text
from ..probing import Probe, compile_part
from ..rewriting import either_order, made_by, operand, sole_user

# A probe's long row holds at most this many numbers.
PROBE_ELEMENTS = 2**22


@dataclasses.dataclass(frozen=True)
class Pooling:
    kind: str  # One of PackTokens' poolings, or "sum".
    tokens: ir.Value
    weights: ir.Value | None = None  # Of a sum: [batch, length], perhaps with a last axis of one.


def find_poolings(probe: Probe, stream: set[ir.Value]) -> dict[ir.Value, Pooling]:
    """The values that are a pooling of the stream."""
    poolings = {}
    sources = {value: {value} for value in stream}
    for node in probe.graph:
        result = node.outputs[0]
        read = {source for x in node.inputs if x for source in sources.get(x, ())}
        if node.domain:
            sources |= {value: {value} for value in node.outputs}
        if node.domain or result in stream or not read:
            continue
        if len(read) == 1 and read <= stream and probe.is_per_row(result):
            (tokens,) = read
            if pooling := _sum(probe, tokens, result) or _pick(probe, tokens, result):
                # A graph that was traced for one row may go on to pick that row.
                while (user := sole_user(result)) and user.op_type in ("Gather", "GatherND"):
                    if _pick(probe, tokens, user.outputs[0]) != pooling:
                        break
                    result = user.outputs[0]
                poolings[result] = pooling
            continue
        sources |= dict.fromkeys(node.outputs, read)
    return poolings


def _sum(probe: Probe, tokens: ir.Value, pooled: ir.Value) -> Pooling | None:
    total = made_by(pooled, "ReduceSum")
    product = made_by(operand(total), "Mul") if total else None
    if not total or not product or integers(total.inputs[-1]) not in ([1], [-2]):
        return None
    weights = next((other for one, other in either_order(product) if one is tokens), None)
    if weights is None or probe.is_hidden_state(weights):
        return None
    # Go back to where there was one weight for each token.
    grid = probe.batch, probe.length
    while dims(weights) != grid and (node := weights.producer()):
        to_float = node.op_type == "Cast" and weights.dtype == ir.DataType.FLOAT
        adds_axis = node.op_type == "Unsqueeze" and dims(weights) == (*grid, 1)
        if not (to_float or adds_axis or node.op_type == "Expand"):
            break
        weights = operand(node)
    if dims(weights) not in (grid, (*grid, 1)):
        return None
    run = compile_part(probe.graph, [weights])
    if any(run(feeds)[0][~probe.attended(feeds)].any() for feeds in probe.batches()):
        return None
    return Pooling("sum", tokens, weights)


def _pick(probe: Probe, tokens: ir.Value, pooled: ir.Value) -> Pooling | None:
    width = dims(tokens)[-1]
    if dims(pooled) != (probe.batch, width) or pooled.dtype != tokens.dtype:
        return None
    has_pad_id = isinstance(probe.inputs, Text) and probe.inputs.pad_id is not None
    kinds = [*["last_not_pad"] * has_pad_id, "last", "first"]
    run = compile_part(probe.graph, [pooled], given=[tokens])
    for feeds in probe.batches(PROBE_ELEMENTS // width):
        # Of both signs and many magnitudes, so that any arithmetic or clipping shows.
        shape = *probe.attended(feeds).shape, width
        noise = np.sinh(8 * np.random.default_rng(0).standard_normal(shape, "f").clip(-4, 4))
        (result,) = run(feeds | {tokens: noise})
        kinds = [kind for kind in kinds if _picks(probe, feeds, kind, noise, result)]
        if not kinds:
            return None
    return Pooling(kinds[0], tokens)


def _picks(probe: Probe, feeds: Feeds, kind: str, noise: Array, result: Array) -> bool:
    attended = eligible = probe.attended(feeds)
    if kind == "last_not_pad" and isinstance(probe.inputs, Text):
        eligible = attended & (feeds[probe.inputs.ids] != probe.inputs.pad_id)
    ranks = eligible if kind == "first" else eligible * np.arange(eligible.shape[1])
    expected = noise[np.arange(len(noise)), ranks.argmax(axis=1)]
    # transformers takes the first place, or without a pad id the last, even if it is padding.
    # That result means nothing, so there the mask decides.
    edge = 0 if kind == "first" else -1
    meaningless = ~attended[:, edge] & (result == noise[:, edge]).all(axis=-1)
    return bool((meaningless | (result == expected).all(axis=-1)).all())
