"""The steps before recognition, in order."""

import onnx_ir as ir

from ..constants import dims
from ..inputs import Text, find_inputs
from ..probing import Probe
from ..recognition.mixers import recognise_mixers
from ..rewriting import NotFusable, nodes_of, operand
from .contrib import finish_transposes, lower_contrib
from .idle_nodes import remove_idle_nodes
from .length_limit import longest_row
from .logits_mask import lift_logits_mask
from .opset import raise_opset
from .quantized_activations import dequantize_activations
from .quantized_weights import dequantize_weights
from .shapes import trace_shapes
from .standardize import merge_duplicates, standardize


def prepare(model: ir.Model, max_length: int) -> Probe:
    graph = model.graph
    recognise_mixers(model)
    standardize(model)
    for node in graph.all_nodes():
        if node.op_type in ("Loop", "Scan", "SequenceMap"):
            raise NotFusable("it has a loop", node.outputs[0])
    raise_opset(model)
    dequantize_activations(model)
    dequantize_weights(model)
    lower_contrib(model)
    logits_mask = lift_logits_mask(model)
    inputs = find_inputs(graph)
    trace = trace_shapes(model, inputs)
    finish_transposes(graph)
    if isinstance(inputs, Text) and dims(inputs.first_state)[:-1] != dims(inputs.ids):
        raise NotFusable("it gives its ids another shape", inputs.first_state)

    batch, length, *_ = dims(inputs.main)
    length = length if isinstance(inputs, Text) else _patches(graph)
    probe = Probe(graph, inputs, batch, length, max_length, logits_mask)
    probe.max_length = longest_row(probe)
    if isinstance(inputs, Text) and inputs.mask and not logits_mask:
        probe.computes_padding = any(map(probe.is_hidden_state, trace.outputs_by_place))
    for condition in trace.conditions:
        if probe.constant(condition) is None:
            raise NotFusable("it takes different branches for different inputs", condition)
    remove_idle_nodes(model, probe)
    merge_duplicates(model)
    return probe


def _patches(graph: ir.Graph) -> int:
    """The number of tokens that an image becomes."""
    for node in nodes_of(graph, "Attention", "Softmax"):
        return dims(operand(node))[-2 if node.op_type == "Attention" else -1]
    raise NotFusable("there is nothing to fuse, as it has no attention")
