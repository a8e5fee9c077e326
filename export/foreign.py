"""Another exporter's graph: what it means, by its outputs and by the files beside it."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.describing.chain import UNIT_OUTPUT, Readout
from onnxruntime_ep_amx.export.describing.describe import Described, describe
from onnxruntime_ep_amx.export.describing.saved import Choices, Saved
from onnxruntime_ep_amx.export.embedding import add_readout
from onnxruntime_ep_amx.export.families import read_architecture
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.graph_passes.preparation.opset import raise_opset
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE
from onnxruntime_ep_amx.stored.manifest import label_names


def describe_graph(model: ir.Model, home: Path, config: dict[str, Any], limit: int) -> Described:
    """A feature extractor also gets the readout that its folder declares."""
    output = _main_output(model.graph)
    rank = len(output.shape) if output.shape else 3 if output.name == "last_hidden_state" else 2
    width = output.shape[-1] if output.shape else None
    embeds = output.name != "logits" and (output.name == UNIT_OUTPUT or not _is_product(output))
    if not isinstance(width, int):
        width = config.get("hidden_size", 0) if embeds else len(label_names(config))

    causal = True  # Where no config tells, as for the decoders that `optimize` has always taken.
    with suppress(AmxError):  # The passes judge the graph, whatever the config says.
        architecture = read_architecture(config)
        causal, limit = architecture.causal, architecture.max_length
    unnamed = not embeds and len(label_names(config)) != width
    if unnamed:
        config = config | {"id2label": None}
    # ImageNet has two labels named "crane", and `optimize` has no way to give other names.
    names = [] if embeds else label_names(config)
    repeated = [name for name, uses in Counter(names).items() if uses > 1]
    if repeated:
        distinct = [f"{name} ({id})" if name in repeated else name for id, name in enumerate(names)]
        config = config | {"id2label": dict(enumerate(distinct))}
    saved = Saved(
        sources=(Source(str(home), home),),
        config={"hidden_size": width} | config if embeds else config,
        causal=causal,
        token_limit=limit,
        hidden=width if rank == 3 else config.get("hidden_size", width),
        logits=None if embeds else width,
        tags=not embeds and rank == 3,
        pooled=embeds and rank != 3,
    )
    described = describe(saved, Choices(task="embed" if embeds else None))
    if unnamed:
        described.notes.warnings.append(
            f"no {CONFIG_FILE} names the graph's {width} labels, so they are numbered."
        )
    if repeated:
        described.notes.warnings.append(
            f"several labels are named {repeated[0]!r}, so such names now end in their ids."
        )
    if not embeds:
        return described
    mask = next((value for value in model.graph.inputs if value.name == "attention_mask"), None)
    # The task classes take the last token themselves, so that graph can keep just its outputs.
    if saved.pooled or mask is None or described.head.readout == Readout(("lasttoken",), width):
        description = replace(described.description, embedding_output=output.name)
        return replace(described, description=description)

    raise_opset(model)
    builder = GraphBuilder(model.graph)
    builder.push_module("readout")  # Keeps its names apart from the graph's.
    states = builder.op.Cast(output, to=ir.DataType.FLOAT)
    add_readout(builder, states, builder.op.Cast(mask, to=ir.DataType.BOOL), described.head)
    return described


def _main_output(graph: ir.Graph) -> ir.Value:
    named = {value.name: value for value in graph.outputs}
    usual = ("logits", UNIT_OUTPUT, "last_hidden_state", "token_embeddings")
    return next((named[name] for name in usual if name in named), graph.outputs[0])


def _is_product(output: ir.Value) -> bool:
    """Whether a head's product makes this output, before its bias or a choice of rows."""
    node = output.producer()
    while node and node.op_type in ("Add", "Cast", "Gather", "GatherND", "Identity", "Reshape"):
        node = node.inputs[0].producer() if node.inputs[0] else None
    return bool(node and node.op_type in ("Gemm", "MatMul"))
