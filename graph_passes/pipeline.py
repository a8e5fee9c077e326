"""The passes, in order."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import log

from .building import Before
from .constants import dims
from .embedding import narrow_embeddings
from .fusion.head import fuse_head
from .fusion.input_norm import fuse_input_norm
from .fusion.last_layer import pool_last_layer
from .fusion.layers import stack_layers
from .fusion.mlp import fuse_mlp
from .fusion.residual import fuse_residual
from .fusion.sparse_head import fuse_sparse_head
from .inputs import Image, Text
from .operators import OPSET, register_schemas
from .preparation.prepare import prepare
from .probing import Probe
from .recognition.activations import recognise_activations
from .recognition.attention import recognise_attention
from .recognition.gemm import recognise_gemms
from .recognition.norms import recognise_norms, restore_head_norms
from .recognition.unit_length import recognise_unit_length
from .report import Report, has_pooled_last_layer, leftovers, rope_theta
from .rewriting import DOMAIN, PADDED, NotFusable, nodes_of, remove_unused, replace
from .unpadding.packing import remove_padding
from .unpadding.padded_parts import padding_is_uniform
from .weight_packing import check_format, layer_starts, pack_weights

DEFAULT_MAX_LENGTH = 32_768

_AS_WIDE_AS_THEIR_WEIGHTS = ("Embedding", "Linear", "Mlp", "SparseHead")


def fuse(
    model: ir.Model,
    *,
    weights: str = "bf16",
    prefix: Sequence[int] = (),
    max_length: int = DEFAULT_MAX_LENGTH,
    keep_output_types: bool = False,
    keep_vocabulary: bool = False,
    pad_id: int | None = None,
    zero_padding: bool = False,
    exact_padding: bool = False,
    needs_mask: bool = True,
    has_fallback: bool = False,
) -> Report:
    """Rewrite a standard transformer in place, into the graph of docs/operators.md.

    `prefix` holds the ids that most rows will start with, and `max_length` is the longest row that
    the model takes. Outputs of 16-bit floats become float32, unless `keep_output_types` is set.
    A logit for each token of the vocabulary is refused, unless `keep_vocabulary` is set.
    Outputs for each place hold the original's results at padding too, unless `zero_padding` is
    set. Of a row's places with `pad_id`, only the first is computed; with `exact_padding`, that
    holds only if the original gives them all one result. A text's graph may lack a mask if
    `needs_mask` is off. `has_fallback` says that the original will take any run that is refused.
    On NotFusable, discard the model.
    """
    check_format(weights)
    graph = model.graph
    nodes_before = len(graph)
    input_shapes = [value.shape for value in graph.inputs]
    output_types = [value.dtype for value in graph.outputs]
    # PackTokens takes no more, so nothing longer needs probing.
    probe = prepare(model, min(max_length, _native.MAX_RUN_TOKENS))
    if needs_mask and isinstance(probe.inputs, Text) and not probe.inputs.mask:
        raise NotFusable("it takes no mask: export it with input_ids and attention_mask")
    probe.has_fallback = has_fallback
    probe.computes_padding = shows_padding = probe.computes_padding and not zero_padding
    if exact_padding and shows_padding and not padding_is_uniform(probe):
        pad_id = None

    model.opset_imports[PADDED] = OPSET
    recognise_norms(model, probe)
    recognise_unit_length(model, probe)
    recognise_gemms(model, probe)
    attention = recognise_attention(model, probe)
    restore_head_norms(model, probe)
    recognise_activations(model)

    pooling = remove_padding(model, probe, attention, prefix, pad_id)

    fuse_sparse_head(model, probe)
    fuse_head(model, probe, keep_vocabulary)
    fuse_mlp(model)
    fuse_residual(model)
    fuse_input_norm(model)
    pool_last_layer(model)

    standard = leftovers(graph)
    narrow_embeddings(model)
    pack_weights(model, weights)
    if keep_output_types:
        cast_outputs(graph, output_types)
    common.CommonSubexpressionEliminationPass()(model)
    remove_unused(model)
    _name_nodes(model)  # Weights are packed as they are written, and an error names their part.

    (pack,) = nodes_of(graph, "PackTokens", domain=DOMAIN)
    report = Report(
        nodes_before,
        fused=Counter(node.op_type for node in graph if node.domain == DOMAIN),
        left=Counter(),
        notes=tuple(
            f"Attention is left to ONNX Runtime in {count} of the layers, and is slower: {reason}."
            for reason, count in attention.unfused.items()
        ),
        weights=weights,
        layers=len(layer_starts(graph)),
        takes_text=isinstance(probe.inputs, Text),
        causal=attention.causal,
        max_length=probe.max_length,
        pooling=pooling,
        shows_padding=shows_padding,
        pads_at_the_end=shows_padding and any(None in each for each in attention.padding.values()),
        pad_id=pack.attributes.get_int("pad_id"),
        rope_theta=rope_theta(graph),
        pooled_last_layer=has_pooled_last_layer(graph),
    )
    stack_layers(model)
    report.left.update(node.op_type for node in standard if node.graph)
    _name_nodes(model)
    _infer_shapes(model, probe, input_shapes, any_batch=not report.left)
    log.info(str(report))
    for note in report.notes:
        log.warning(note)
    return report


def cast_outputs(graph: ir.Graph, types: list[ir.DataType | None]) -> None:
    for value, dtype in zip(list(graph.outputs), types, strict=True):
        if dtype and dtype != value.dtype:
            uses = tuple(value.uses())
            narrow = Before(graph[-1]).Cast(value, to=dtype)
            narrow.dtype = dtype
            replace(value, narrow)
            for user, index in uses:
                user.replace_input_with(index, value)
    graph.sort()


def _name_nodes(model: ir.Model) -> None:
    """ONNX Runtime's errors and profiles show these names."""
    seen: Counter[str] = Counter()
    for node in model.graph:
        node.name = f"{node.op_type}_{seen[node.op_type]}"
        node.metadata_props.clear()
        seen[node.op_type] += 1
        for index, value in enumerate(node.outputs):
            if not value.is_graph_output():
                value.name = f"{node.name}:{index}"
    common.NameFixPass()(model)


def _infer_shapes(
    model: ir.Model, probe: Probe, declared: list[ir.Shape | None], any_batch: bool
) -> None:
    """Replace the shapes of the sample batch by symbolic ones."""
    graph = model.graph
    (pack,) = nodes_of(graph, "PackTokens", domain=DOMAIN)
    # A graph that was traced for one row takes any batch, unless part of it is still there.
    any_batch &= len(pack.outputs) == 4
    for value, shape in zip(graph.inputs, declared, strict=True):
        value.shape = shape
        if shape and isinstance(probe.inputs, Image):
            value.shape = ir.Shape([shape[0], *probe.inputs.size])
        elif shape and any_batch and shape[0] == 1:
            value.shape = ir.Shape(["batch", shape[1]])
    for node in graph:
        for value in node.outputs:
            # Packed weights do not show their width.
            is_gemm = node.domain == DOMAIN and node.op_type in _AS_WIDE_AS_THEIR_WEIGHTS
            value.shape = ir.Shape([None, dims(value)[-1]]) if is_gemm else None
    register_schemas()
    common.ShapeInferencePass(check_type=False, data_prop=False)(model)
