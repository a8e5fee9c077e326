"""Padding removal: the stream runs on [tokens, channels], between PackTokens and its ways back."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_amx import _native

from ..building import Before
from ..constants import dims, scalar
from ..inputs import Text
from ..operators import OPSET, RECURRENT, add_operator, required, update
from ..probing import Probe
from ..recognition.attention import Findings
from ..rewriting import (
    DOMAIN,
    PADDED,
    NotFusable,
    either_order,
    nodes_of,
    operand,
    remove_unused,
    replace,
)
from .padded_parts import check_ignores_padding, find_padded_parts
from .pooling import Pooling, find_poolings
from .side_inputs import Packer
from .token_stream import ALONG_AXIS, ALONG_INPUT, find_stream, token_inputs


def remove_padding(
    model: ir.Model, probe: Probe, attention: Findings, prefix: Sequence[int], pad_id: int | None
) -> tuple[str, ...]:
    """Returns the kinds of pooling that the graph has."""
    graph, inputs, causal = model.graph, probe.inputs, attention.causal
    stream = find_stream(probe)
    if not any(node.outputs[0] in stream for node in nodes_of(graph, "Linear", domain=PADDED)):
        raise NotFusable("there is nothing to fuse, as it has no GEMM on its tokens")
    poolings = find_poolings(probe, stream)
    kinds = tuple(dict.fromkeys(pooling.kind for pooling in poolings.values()))
    places = {pooling.place for pooling in poolings.values()}
    parts = find_padded_parts(probe, stream, poolings)
    for result, read in parts.items():
        check_ignores_padding(probe, result, read, stream)
    # PackTokens names the pooled tokens itself if nothing else leaves the stream.
    is_alone = len(kinds) == len(places) == 1 and not parts
    picks = kinds[0] if is_alone and kinds != ("sum",) else None
    if not picks:  # These keep their own nodes.
        poolings = {v: p for v, p in poolings.items() if p.kind != "last_not_pad" and not p.place}
        parts = find_padded_parts(probe, stream, poolings)

    if probe.logits_mask and (poolings or list(parts) != [*stream.intersection(graph.outputs)]):
        raise NotFusable("it does not treat each of its marked tokens by itself")

    pooling = "marked" if probe.logits_mask else picks or "none"
    pack = _add_pack_tokens(probe, pooling, {place for place in places if place}, pad_id)
    tokens, positions, plan, rows, cells = pack.outputs
    _pack_stream(probe, stream, Packer(probe, pack))
    if isinstance(inputs, Text):
        inputs.embedding.replace_input_with(1, tokens)
    for table in nodes_of(graph, "RotaryTable", domain=PADDED):
        update(table, positions=positions)
    attentions = nodes_of(graph, "Attention", domain=PADDED)
    for node in attentions:
        update(node, plan=plan)
        if probe.computes_padding:
            update(node, **attention.padding[node]._asdict())
    for node in nodes_of(graph, *RECURRENT, domain=PADDED):
        if not causal:
            raise NotFusable("it has recurrent layers, and no causal attention", node.outputs[0])
        update(node, plan=plan)

    exits = {x for read in parts.values() for x in read & stream}
    for value in [value for node in graph for value in node.outputs if value in exits]:
        _leave_stream(value, rows, stream, marked=bool(probe.logits_mask))
    for value, each in poolings.items():
        replace(
            value, _pooled(value, each, rows, None if picks else required(pack, "attention_mask"))
        )
    for value in stream:
        value.shape = ir.Shape([probe.batch * probe.length, dims(value)[-1]])
    for node in graph:
        node.domain = DOMAIN if node.domain else ""
    del model.opset_imports[PADDED]
    model.opset_imports[DOMAIN] = OPSET
    _remove_unit_factors(graph, stream)
    graph.sort()
    remove_unused(model)

    # A token that rows share has no one cell.
    shares = causal and not cells.uses()
    pack.resize_outputs(5 if cells.uses() else 4)
    update(pack, causal=None if causal else 0, share=0 if causal and not shares else None)
    if shares and prefix and picks in ("last", "last_not_pad"):
        update(pack, prefix=list(prefix))
    return kinds


def _add_pack_tokens(probe: Probe, pooling: str, places: set[str], pad_id: int | None) -> ir.Node:
    """`places` are those that the graph pools even if they are padding."""
    inputs, first = probe.inputs, probe.graph[0]
    shows_padding = probe.computes_padding
    if len(places) > 1:  # PackTokens looks after one, so here it is to compute them all.
        shows_padding, places, pad_id = True, set(), None
    probe.computes_padding = shows_padding or bool(places)
    pad_id = pad_id if probe.computes_padding else None
    op = Before(first)
    if isinstance(inputs, Text):
        ids, mask, positions = (
            op.Cast(x, to=ir.DataType.INT64) if x and x.dtype != ir.DataType.INT64 else x
            for x in (inputs.ids, inputs.mask, inputs.positions)
        )
        mask = mask or op.ConstantOfShape(op.Shape(ids), value=ir.tensor(np.array([1])))
        vocab_size = inputs.vocab_size
        pad_id = inputs.pad_id if "last_not_pad" in (pooling, *places) else pad_id
    else:
        shape = op.Concat(op.Shape(inputs.pixels, end=1), [probe.length], axis=0)
        ids, mask = (op.ConstantOfShape(shape, value=ir.tensor(np.array([n]))) for n in (0, 1))
        positions, vocab_size = None, 1
    checked = add_operator(first, "CheckVersion", x=ids, version=_native.GRAPH_VERSION)
    return add_operator(
        first,
        "PackTokens",
        outputs=5,
        input_ids=checked.outputs[0],
        attention_mask=mask,
        position_ids=positions,
        logits_mask=probe.logits_mask,
        vocab_size=vocab_size,
        max_length=probe.max_length,
        pooling=pooling,
        pooled_place=min(places, default=None),
        shows_padding=1 if shows_padding else None,
        pad_id=pad_id,
    )


def _pack_stream(probe: Probe, stream: set[ir.Value], packer: Packer) -> None:
    for node in [node for node in probe.graph if node.outputs[0] in stream]:
        if node.outputs[0] is probe.inputs.first_state:
            continue
        for index in token_inputs(node):
            if (value := operand(node, index)) not in stream:
                node.replace_input_with(index, packer.packed(value))
        if node.op_type in ALONG_AXIS:
            node.attributes.add(ir.AttrInt64("axis", -1))
        elif node.op_type in ALONG_INPUT:
            node.replace_input_with(ALONG_INPUT[node.op_type], Before(node).value([-1]))


def _remove_unit_factors(graph: ir.Graph, stream: set[ir.Value]) -> None:
    """A mask that zeroed the padding is now a constant one."""
    for node in nodes_of(graph, "Mul"):
        for x, factor in either_order(node):
            if scalar(factor) == 1 and x in stream:
                replace(node.outputs[0], x)
                break


def _leave_stream(value: ir.Value, rows: ir.Value, stream: set[ir.Value], *, marked: bool) -> None:
    """Give all that lies outside the stream the marked tokens of `value`, or its padded form."""
    producer = value.producer()
    assert producer is not None
    inside = [use for use in value.uses() if use.node.outputs[0] in stream]
    if marked:
        replace(value, Before(producer).Gather(value, rows))
    else:
        replace(value, add_operator(producer, "UnpackTokens", x=value, rows=rows).outputs[0])
    for user, index in inside:
        user.replace_input_with(index, value)


def _pooled(value: ir.Value, pooling: Pooling, rows: ir.Value, mask: ir.Value | None) -> ir.Value:
    """With `mask`, `rows` is [batch, length]. Without, it names the pooled tokens."""
    node = value.producer()
    assert node is not None
    op, x = Before(node), pooling.tokens
    if weights := pooling.weights:
        is_float, has_channel = weights.dtype == ir.DataType.FLOAT, len(dims(weights)) == 3
        weights = op.Squeeze(weights, [2]) if has_channel else weights
        weights = weights if is_float else op.Cast(weights, to=ir.DataType.FLOAT)
        return add_operator(node, "SumTokens", x=x, rows=rows, weights=weights).outputs[0]
    if mask is None:
        return op.Gather(x, rows)
    unpacked = add_operator(node, "UnpackTokens", x=x, rows=rows).outputs[0]
    column = op.ArgMax(mask, axis=1, select_last_index=int(pooling.kind == "last"))
    return op.GatherND(unpacked, column, batch_dims=1)
