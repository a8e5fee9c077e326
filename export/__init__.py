"""Checkpoint to standard ONNX graph, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from onnxruntime_ep_amx import graph_passes
from onnxruntime_ep_amx.export.checkpoint import Checkpoint, RevisionOf, open_checkpoint
from onnxruntime_ep_amx.export.describing.chain import UNNORMALIZED_OUTPUT
from onnxruntime_ep_amx.export.describing.describe import describe
from onnxruntime_ep_amx.export.describing.saved import Choices, Saved
from onnxruntime_ep_amx.export.describing.summary import log_summary
from onnxruntime_ep_amx.export.graph import build_model
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.writing import cached_prefix, write_manifest, write_truncation
from onnxruntime_ep_amx.graph_passes.weight_packing import check_format
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import StrPath, replacing
from onnxruntime_ep_amx.stored.onnx_files import interface, keep_interface, save_model

__all__ = ["Choices", "Export", "export_model", "write_export"]


class Export(NamedTuple):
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
) -> Path:
    """Export a checkpoint, or a LoRA adapter of one, and return the folder.

    Args:
        model: A hub name or a folder.
        output_dir: A new or empty folder, or an earlier export, which is replaced.
        task: classify, rerank, embed, tag or generate. Left out, what the checkpoint declares.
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
    """
    choices = Choices(
        task=task,
        labels=labels,
        label_names=label_names,
        problem_type=problem_type,
        template=template,
        max_tokens=max_tokens,
        truncation_side=truncation_side,
        head_bias=head_bias,
    )
    return write_export(
        model, output_dir, choices, weights=weights, fuse=fuse, base=base, revision=revision
    ).folder


def write_export(
    model: StrPath,
    output_dir: StrPath,
    choices: Choices,
    *,
    weights: str = "bf16",
    fuse: bool = True,
    base: StrPath | None = None,
    revision: str | None = None,
    base_revision: RevisionOf | None = None,
) -> Export:
    """`export_model`, for a caller that must know what the folder was made from."""
    check_format(weights)
    if weights != "bf16" and not fuse:
        raise AmxError(f"{weights} weights need the fused graph: an unfused one is float32")
    checkpoint = open_checkpoint(model, base, revision, choices.head_bias, base_revision)
    described = describe(_saved(checkpoint), choices)
    head, description = described.head, described.description
    if (id := max(head.token_ids, default=0)) >= checkpoint.architecture.vocab_size:
        raise AmxError(f"A label's token has the id {id}, outside the model's vocabulary")
    onnx_model = build_model(checkpoint, head)
    if left_over := checkpoint.left_over():
        log.warning(f"The config has no use for {len(left_over)} tensors, such as {left_over[0]}")

    source, *bases = checkpoint.sources
    with replacing(output_dir, sources=[each.folder for each in checkpoint.sources]) as staged:
        described.write_tokenizer(staged)
        prefix = cached_prefix(staged, description)
        if fuse:
            max_length = checkpoint.architecture.max_length
            graph_passes.fuse(
                onnx_model, weights=weights, prefix=prefix, max_length=max_length, zero_padding=True
            )
        save_model(onnx_model, staged)
        keep_interface(staged, interface(onnx_model) - {UNNORMALIZED_OUTPUT})
        write_truncation(staged, description)
        write_manifest(
            staged,
            described.config,
            description,
            weights=weights if fuse else "fp32",
            fused=fuse,
            source=source.name,
            revision=source.commit,
            base=bases[0].name if bases else None,
            base_revision=bases[0].commit if bases else None,
        )
    log_summary(description, head.names, described.notes)
    return Export(Path(output_dir), checkpoint.sources, described.declared_task)


def _saved(checkpoint: Checkpoint) -> Saved:
    return Saved(
        sources=checkpoint.sources,
        config=checkpoint.config,
        causal=checkpoint.architecture.causal,
        tags=checkpoint.classifies == "token",
        token_limit=checkpoint.architecture.max_length,
        hidden=checkpoint.architecture.hidden,
        logits=checkpoint.label_count if checkpoint.is_classifier else None,
    )
