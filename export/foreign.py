"""Another exporter's graph: what it means, by its outputs and by the files beside it."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_amx.export.families import read_architecture
from onnxruntime_ep_amx.export.metadata.labels import with_distinct_labels
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import UNIT_OUTPUT
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.task import TaskExport
from onnxruntime_ep_amx.export.tasks import plan_export
from onnxruntime_ep_amx.graph_passes.inputs import Text
from onnxruntime_ep_amx.graph_passes.preparation.prepare import prepare
from onnxruntime_ep_amx.graph_passes.probing import compile_part
from onnxruntime_ep_amx.graph_passes.rewriting import nodes_of
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE
from onnxruntime_ep_amx.stored.manifest import label_names


def plan_foreign(model: ir.Model, home: Path, config: dict[str, Any], limit: int) -> TaskExport:
    """A feature extractor also gets the readout that its folder declares."""
    output = _main_output(model.graph)
    rank = len(output.shape) if output.shape else 3 if output.name == "last_hidden_state" else 2
    width = output.shape[-1] if output.shape else None
    embeds = output.name != "logits" and (output.name == UNIT_OUTPUT or not _is_product(output))
    if not isinstance(width, int):
        width = config.get("hidden_size", 0) if embeds else len(label_names(config))

    try:
        architecture = read_architecture(config)
        causal, limit = architecture.causal, architecture.max_length
    except AmxError:  # The passes judge the graph, whatever the config says.
        causal = _is_causal(model, limit)
    unnamed = not embeds and len(label_names(config)) != width
    if unnamed:
        config = config | {"id2label": None}
    renamings: list[str] = []
    if not embeds:  # `optimize` has no way to give other names.
        config = with_distinct_labels(config, renamings)
    source = SourceModel(
        sources=(Source(str(home), home),),
        config={"hidden_size": width} | config if embeds else config,
        causal=causal,
        token_limit=limit,
        hidden=width if rank == 3 else config.get("hidden_size", width),
        logits=None if embeds else width,
        labels_tokens=not embeds and rank == 3,
        pooled=embeds and rank != 3,
    )
    plan = plan_export(source, ExportOptions(task="embed" if embeds else None))
    if unnamed:
        plan.notices.warnings.append(
            f"no {CONFIG_FILE} names the graph's {width} labels, so they are numbered."
        )
    plan.notices.warnings += renamings
    plan.extend_graph(model, output)
    return plan


def _main_output(graph: ir.Graph) -> ir.Value:
    named = {value.name: value for value in graph.outputs}
    usual = ("logits", UNIT_OUTPUT, "last_hidden_state", "token_embeddings")
    return next((named[name] for name in usual if name in named), graph.outputs[0])


def _is_causal(model: ir.Model, limit: int) -> bool:
    """Whether the first token attends in the same way, whatever comes after it."""
    probe = prepare(model.clone(), limit)
    inputs, attentions = probe.inputs, nodes_of(probe.graph, "Attention", "Softmax")
    if not (isinstance(inputs, Text) and attentions):
        return False
    run, feeds = compile_part(probe.graph, attentions[0].outputs[:1]), inputs.feeds("111")
    other_ids = feeds[inputs.ids].copy()
    other_ids[:, 1:] = (other_ids[:, 1:] + 1) % inputs.vocab_size
    (one,), (other,) = run(feeds), run(feeds | {inputs.ids: other_ids})
    return np.array_equal(one[..., 0, :], other[..., 0, :])


def _is_product(output: ir.Value) -> bool:
    """Whether a head's product makes this output, before its bias or a choice of rows."""
    node = output.producer()
    while node and node.op_type in ("Add", "Cast", "Gather", "GatherND", "Identity", "Reshape"):
        node = node.inputs[0].producer() if node.inputs[0] else None
    return bool(node and node.op_type in ("Gemm", "MatMul"))
