"""The GEMMs that follow the last layer stay in float32, as Head."""

import onnx_ir as ir

from ..constants import dims
from ..inputs import Text
from ..operators import add_operator, optional, required
from ..probing import Probe
from ..rewriting import DOMAIN, NotFusable, ancestors, nodes_of, remove_unused, replace

# On every token, a wider GEMM than this is worth packing.
MOST_LABELS = 128


def fuse_head(model: ir.Model, probe: Probe, keep_vocabulary: bool) -> None:
    if probe.logits_mask:  # A whole vocabulary is far too wide for float32.
        return
    graph = model.graph
    # The last layer ends in the last residual connection.
    layers = ancestors(
        add.outputs[0]
        for add in nodes_of(graph, "Add")
        if add.outputs[0].shape is not None
        and not probe.is_per_row(add.outputs[0])
        and all(x and probe.is_hidden_state(x) for x in add.inputs)
    )
    (pack,) = nodes_of(graph, "PackTokens", domain=DOMAIN)
    will_be_pooled = pack.attributes.get_string("pooling") != "none"
    for linear in nodes_of(graph, "Linear", domain=DOMAIN):
        (result,) = linear.outputs
        is_pooled, width = probe.is_per_row(result), dims(result)[-1]
        if result in layers and not is_pooled:
            continue
        if isinstance(probe.inputs, Text) and width == probe.inputs.vocab_size:
            if keep_vocabulary:
                continue
            if not (is_pooled or will_be_pooled) and all(map(probe.is_per_row, graph.outputs)):
                continue  # A sparse embedder, which pools the logits of all its tokens.
            raise NotFusable(
                "it is a language model, with a logit for each token of its vocabulary: export "
                "its checkpoint with `ort-amx export --label` to classify, or with --task generate"
            )
        if is_pooled or will_be_pooled or width <= MOST_LABELS:
            head = add_operator(
                linear,
                "Head",
                x=required(linear, "x"),
                weights=required(linear, "weights"),
                bias=optional(linear, "bias"),
                activation=linear.attributes.get_string("activation"),
            )
            replace(result, head.outputs[0])
    remove_unused(model)
