"""Checkpoint to standard ONNX graph, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnxruntime_ep_amx.export.checkpoint import Checkpoint, RevisionOf, open_checkpoint
from onnxruntime_ep_amx.export.graph import build_model
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.tasks import find_task, plan_export, strongest_evidence
from onnxruntime_ep_amx.export.writing import write_folder
from onnxruntime_ep_amx.graph_passes.weight_packing import check_format
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import StrPath, replacing
from onnxruntime_ep_amx.stored.onnx_files import interface

__all__ = ["ExportOptions", "ExportResult", "export_model", "read_declared_task", "write_export"]


class ExportResult(NamedTuple):
    folder: Path
    sources: tuple[Source, ...]  # An adapter, and then its base.
    declared_task: str  # What the task is where none is chosen.


def export_model(
    model: StrPath,
    output_dir: StrPath,
    *,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    template: str | None = None,
    weights: str = "bf16",
    max_tokens: int | None = None,
    fuse: bool = True,
    base: StrPath | None = None,
    revision: str | None = None,
    label_names: Sequence[str] | None = None,
    problem_type: str | None = None,
    truncation_side: str | None = None,
    head_bias: bool | None = None,
    adapter: str | None = None,
) -> Path:
    """Export a checkpoint, or a LoRA adapter of one, and return the folder.

    Args:
        model: A hub name or a folder.
        output_dir: A new or empty folder, or an earlier export, which is replaced.
        task: Such as classify, embed or generate. Left out, what the checkpoint declares.
        labels: Each label's spelling, to make a classifier of a causal model.
        template: A prompt that holds {text}, or {query} and {document}.
        weights: bf16, int8 or int4.
        max_tokens: Where the task classes and commands cut a text, unless told otherwise. Left
            out, the length that the checkpoint declares. To generate, the context that a prompt
            and its reply share.
        fuse: False writes a float32 graph that stock ONNX Runtime runs.
        base: An adapter's base model, in place of the one that it names.
        revision: A branch, tag or commit of a model on the hub.
        label_names: The names of a classifier's labels, in the order of its logits.
        problem_type: single_label_classification, multi_label_classification or regression.
        truncation_side: right keeps the start of a long text, and left its end.
        head_bias: Whether a decoder's score.bias applies, which transformers would drop.
        adapter: One of the adapters that the checkpoint itself holds, such as Jina v3's.
    """
    options = ExportOptions(
        task=task,
        labels=labels,
        label_names=label_names,
        problem_type=problem_type,
        template=template,
        max_tokens=max_tokens,
        truncation_side=truncation_side,
        head_bias=head_bias,
        adapter=adapter,
    )
    return write_export(
        model, output_dir, options, weights=weights, fuse=fuse, base=base, revision=revision
    ).folder


def write_export(
    model: StrPath,
    output_dir: StrPath,
    options: ExportOptions,
    *,
    weights: str = "bf16",
    fuse: bool = True,
    base: StrPath | None = None,
    revision: str | None = None,
    base_revision: RevisionOf | None = None,
) -> ExportResult:
    """`export_model`, for a caller that must know what the folder was made from."""
    check_format(weights)
    if weights != "bf16" and not fuse:
        raise AmxError(f"{weights} weights need the fused graph: an unfused one is float32")
    if options.task is not None:
        find_task(options.task)  # Before any download.
    checkpoint = open_checkpoint(
        model, base, revision, options.head_bias, base_revision, options.adapter
    )
    if not checkpoint.architecture.layers:
        if weights != "bf16":
            raise AmxError(f"{model} has no layers, whose weights could be {weights}")
        fuse = False
    plan = plan_export(_source_model(checkpoint), options)
    graph = build_model(checkpoint, plan.manifest.task, plan.add_head, plan.transformer)
    if left_over := checkpoint.left_over():
        log.warning(f"The config has no use for {len(left_over)} tensors, such as {left_over[0]}")

    source, *bases = checkpoint.sources
    plan.record(
        weights=weights if fuse else "fp32",
        fused=fuse,
        source=source.name,
        revision=source.commit,
        base=bases[0].name if bases else None,
        base_revision=bases[0].commit if bases else None,
    )
    with replacing(output_dir, sources=[each.folder for each in checkpoint.sources]) as staged:
        plan.write_tokenizer(staged)
        public = interface(graph).difference(plan.private_outputs)
        fusing = plan.fusing_options()
        fusing.setdefault("max_length", checkpoint.architecture.max_length)
        write_folder(staged, graph, plan.config, plan.manifest, public, **fusing)
    plan.log_summary()
    return ExportResult(Path(output_dir), checkpoint.sources, plan.declared_task)


def read_declared_task(model: StrPath, revision: str | None, base_revision: RevisionOf) -> str:
    checkpoint = open_checkpoint(model, None, revision, base_revision=base_revision)
    return strongest_evidence(_source_model(checkpoint), ExportOptions())[0]


def _source_model(checkpoint: Checkpoint) -> SourceModel:
    return SourceModel(
        sources=checkpoint.sources,
        subfolder=checkpoint.subfolder,
        config=checkpoint.config,
        causal=checkpoint.architecture.causal,
        labels_tokens=checkpoint.classifies == "token",
        finds_spans=checkpoint.classifies == "span",
        token_limit=checkpoint.architecture.max_length,
        hidden=checkpoint.architecture.hidden,
        is_static=not checkpoint.architecture.layers,
        patches=checkpoint.architecture.patches,
        logits=checkpoint.label_count if checkpoint.is_classifier else None,
    )
