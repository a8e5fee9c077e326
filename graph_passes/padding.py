"""Padding removal: the layers run on [tokens, hidden], between PackTokens and its way back."""

import functools
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .constants import dims
from .pooling import check_ignores_padding, find_pooling
from .probing import Probe
from .rewriting import DOMAIN, NotFusable, ancestors, insert, made_by, operand


def remove_padding(model: ir.Model, probe: Probe, prefix: Sequence[int]) -> None:
    graph, inputs = model.graph, probe.inputs
    stream = _token_stream(probe)
    pooling = find_pooling(probe, stream)
    if not pooling:
        check_ignores_padding(probe, stream)
    attentions = [node for node in graph if made_by(node.outputs[0], "Attention")]

    attributes: dict[str, int | str | list[int]] = {
        "vocab_size": inputs.vocab_size,
        "max_length": probe.max_length,
        "pooling": pooling.kind if pooling else "none",
    }
    if attributes["pooling"] == "last_not_pad":
        assert inputs.pad_id is not None
        attributes["pad_id"] = inputs.pad_id
    if pooling and prefix:
        attributes |= {"prefix": list(prefix), "layers": len(attentions)}

    # Whatever was first in the graph, everything that is added here comes before it.
    first = graph[0]
    operands = [
        x
        if x.dtype == ir.DataType.INT64
        else insert(first, "Cast", x, domain="", to=ir.DataType.INT64)
        for x in filter(None, (inputs.ids, inputs.mask, inputs.positions))
    ]
    pack = ir.node("PackTokens", operands, attributes, domain=DOMAIN, num_outputs=4)
    first.prepend(pack)
    tokens, positions, plan, rows = pack.outputs

    inputs.embedding.replace_input_with(1, tokens)
    rotary = functools.cache(
        lambda frequencies: insert(first, "RotaryTable", positions, frequencies)
    )
    for attention in attentions:
        projection = operand(attention).producer()
        assert projection is not None
        projection.replace_input_with(3, rotary(operand(projection, 3)))
        attention.resize_inputs(3)
        attention.replace_input_with(2, plan)

    if pooling:
        _redirect(pooling.pooled, ir.node("Gather", [pooling.tokens, rows]), stream)
    else:
        for value in sorted(ancestors(graph.outputs, stop_at=stream) & stream, key=str):
            _redirect(value, ir.node("UnpackTokens", [value, rows], domain=DOMAIN), stream)
    RemoveUnusedNodesPass()(model)


def _token_stream(probe: Probe) -> set[ir.Value]:
    """The embedded tokens, and all that our operators alone compute from them."""
    stream = set(probe.inputs.embedding.outputs)
    for node in probe.graph:
        if node.domain != DOMAIN:
            continue
        if node.op_type in ("Rotate", "CausalAttention"):
            raise NotFusable("its heads are not merged straight after attention", node.outputs[0])
        strangers = [x for x in node.inputs if x and x not in stream and not x.is_initializer()]
        if not strangers:
            stream.update(node.outputs)
        elif len(dims(strangers[0])) != 2 or node.op_type not in ("Linear", "RmsNorm"):
            between = ancestors(strangers[:1], stop_at=stream) - stream
            kinds = sorted({maker.op_type for x in between if (maker := x.producer())})
            raise NotFusable(
                "a layer may hold only RMSNorm, attention and a SiLU-gated MLP without biases, "
                f"and one has {', '.join(kinds[:8])} left over",
                strangers[0],
            )
    return stream


def _redirect(old: ir.Value, node: ir.Node, stream: set[ir.Value]) -> None:
    """Let `node` take the place of `old` for all that lies outside the stream."""
    producer, (new,) = old.producer(), node.outputs
    assert producer is not None and producer.graph is not None
    producer.append(node)
    new.type, new.shape = old.type, old.shape
    for user, index in tuple(old.uses()):
        if user is not node and user.outputs[0] not in stream:
            user.replace_input_with(index, new)
    outputs = producer.graph.outputs
    for index, output in enumerate(outputs):
        if output is old:
            outputs[index] = new
            old.name, new.name = new.name, old.name
