"""The passes, in order."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from onnxruntime_ep_amx.batching import MAX_RUN_TOKENS
from onnxruntime_ep_amx.messages import AmxError, notice

from .attention import fuse_attention
from .embedding import narrow_embedding
from .gated_mlp import fuse_gated_mlp
from .head import fuse_head
from .idle_nodes import remove_idle_nodes
from .inputs import find_inputs
from .last_layer import pool_last_layer
from .linear import fuse_linear
from .operators import VERSION, register_schemas
from .padding import remove_padding
from .probing import Probe
from .qkv_projection import fuse_qkv_projection
from .report import Report, leftovers, summarise
from .residual import fuse_residual
from .rewriting import DOMAIN
from .rms_norm import fuse_rms_norm
from .rotary import fuse_rotary
from .shapes import trace_shapes
from .standardize import merge_duplicates, standardize
from .unit_length import fuse_unit_length
from .weight_packing import WEIGHT_FORMATS, pack_weights

DEFAULT_MAX_LENGTH = 32_768


def fuse(
    model: ir.Model,
    *,
    weights: str = "bf16",
    prefix: Sequence[int] = (),
    max_length: int = DEFAULT_MAX_LENGTH,
) -> Report:
    """Rewrite a standard decoder in place, into the graph of docs/operators.md.

    `prefix` holds the ids that most rows will start with, and `max_length` is the longest row that
    the model takes. The layers are fused all or not at all: on NotFusable, discard the model.
    """
    if weights not in WEIGHT_FORMATS:
        raise AmxError(f"weights must be {' or '.join(WEIGHT_FORMATS)}, not {weights!r}")
    graph = model.graph
    nodes_before = len(graph)
    standardize(model)
    inputs = find_inputs(graph)
    declared = {value: value.shape for value in graph.inputs}
    trace_shapes(model, inputs)
    # PackTokens takes no more, so nothing longer needs probing.
    probe = Probe(graph, inputs, min(max_length, MAX_RUN_TOKENS))
    remove_idle_nodes(model, probe)
    merge_duplicates(model)

    model.opset_imports[DOMAIN] = VERSION
    fuse_rms_norm(model)
    fuse_unit_length(model)
    fuse_linear(model, probe)
    fuse_residual(model, probe)
    fuse_gated_mlp(model)
    fuse_attention(model, probe)
    fuse_rotary(model, probe)
    fuse_qkv_projection(model)
    remove_padding(model, probe, prefix)
    fuse_head(model, inputs.vocab_size)
    pool_last_layer(model)
    narrow_embedding(model, inputs.embedding)
    pack_weights(model, weights)

    common.RemoveUnusedNodesPass()(model)
    _name_nodes(model)
    _infer_shapes(model, declared)
    report = summarise(graph, nodes_before, weights)
    notice(str(report))
    return report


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


def _infer_shapes(model: ir.Model, declared: dict[ir.Value, ir.Shape | None]) -> None:
    """Replace the shapes of the sample batch by symbolic ones."""
    # A graph that was traced for one row takes any batch, unless part of it is still there.
    any_batch = not leftovers(model.graph)
    for value, shape in declared.items():
        value.shape = shape
        if any_batch and shape and shape[0] == 1:
            value.shape = ir.Shape(["batch", shape[1]])
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    register_schemas()
    common.ShapeInferencePass(check_type=False, data_prop=False)(model)
