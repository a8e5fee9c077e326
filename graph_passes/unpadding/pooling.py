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

# Each way to pick a token, as PackTokens' `pooling` and `pooled_place`. With a place, the graph
# takes it even if it is not attended, as transformers does.
PICKS = (
    ("last_not_pad", None),
    ("last", None),
    ("first", None),
    ("last_not_pad", "last_not_pad"),
    ("last", "last"),
    ("last", "counted"),
    ("first", "first"),
)


@dataclasses.dataclass(frozen=True)
class Pooling:
    kind: str  # One of PackTokens' poolings, or "sum".
    tokens: ir.Value
    weights: ir.Value | None = None  # Of a sum: [batch, length], perhaps with a last axis of one.
    place: str | None = None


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
    picks = [(kind, place) for kind, place in PICKS if has_pad_id or kind != "last_not_pad"]
    run = compile_part(probe.graph, [pooled], given=[tokens])
    for feeds in probe.batches(PROBE_ELEMENTS // width):
        # Of both signs and many magnitudes, so that any arithmetic or clipping shows.
        shape = *probe.attended(feeds).shape, width
        noise = np.sinh(8 * np.random.default_rng(0).standard_normal(shape, "f").clip(-4, 4))
        (result,) = run(feeds | {tokens: noise})
        rows = np.arange(len(noise))
        picks = [
            x for x in picks if np.array_equal(result, noise[rows, _columns(probe, feeds, *x)])
        ]
        if not picks:
            return None
    kind, place = picks[0]
    return Pooling(kind, tokens, place=place)


def _columns(probe: Probe, feeds: Feeds, kind: str, place: str | None) -> Array:
    """The column that this pick takes in each row."""
    attended = probe.attended(feeds)
    eligible = attended | bool(place)
    if kind == "last_not_pad" and isinstance(probe.inputs, Text):
        eligible &= feeds[probe.inputs.ids] != probe.inputs.pad_id
    ranks = eligible if kind == "first" else eligible * np.arange(eligible.shape[1])
    columns: Array = attended.sum(axis=1) - 1 if place == "counted" else ranks.argmax(axis=1)
    return columns
