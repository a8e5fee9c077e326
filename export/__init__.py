"""Checkpoint to standard ONNX graph, without torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx import graph_passes
from onnxruntime_ep_amx.export.checkpoint import Checkpoint, open_checkpoint
from onnxruntime_ep_amx.export.graph import build_model
from onnxruntime_ep_amx.export.heads import Head, choose_head
from onnxruntime_ep_amx.folder import (
    TOKENIZER_FILE,
    Manifest,
    StrPath,
    copy_tokenizer,
    replacing,
    write_config,
)
from onnxruntime_ep_amx.graph_passes.weight_packing import WEIGHT_FORMATS
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.onnx_files import save_model
from onnxruntime_ep_amx.prompts import Prompt

__all__ = ["export_model"]


def export_model(
    model: StrPath,
    output_dir: StrPath,
    *,
    task: str | None = None,
    labels: Mapping[str, str] | None = None,
    template: str | None = None,
    weights: str = "bf16",
    max_tokens: int = 512,
    fuse: bool = True,
    base: StrPath | None = None,
    revision: str | None = None,
) -> Path:
    """Export a Qwen3, Qwen2 or Llama checkpoint, or a LoRA adapter of one, and return the folder.

    Args:
        model: A hub name or a folder.
        output_dir: A new or empty folder, or an earlier export, which is replaced.
        task: classify, rerank or embed. Left out, what the checkpoint declares, else classify.
        labels: Each label's token, to make a classifier of a causal model.
        template: A prompt that holds {text}, or {query} and {document}.
        weights: bf16 or int8.
        max_tokens: Where the task classes and commands cut a text, unless told otherwise.
        fuse: False writes a float32 graph that stock ONNX Runtime runs.
        base: An adapter's base model, in place of the one that it names.
        revision: A branch, tag or commit of a model on the hub.
    """
    if weights not in WEIGHT_FORMATS:
        raise AmxError(f"weights must be bf16 or int8, not {weights!r}")
    if weights == "int8" and not fuse:
        raise AmxError("int8 weights need the fused graph: an unfused one is float32")
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise AmxError(f"max_tokens must be at least 1, not {max_tokens!r}")

    checkpoint = open_checkpoint(model, base, revision)
    max_length = checkpoint.architecture.max_length
    if max_tokens > max_length:
        notice(f"Texts will be cut at {max_length} tokens, the model's own limit")
        max_tokens = max_length
    head = choose_head(checkpoint, task, labels, template)
    prefix = _fixed_start(checkpoint, head, max_tokens)
    onnx_model = build_model(checkpoint, head)
    if left_over := checkpoint.left_over():
        notice(f"The config has no use for {len(left_over)} tensors, such as {left_over[0]}")

    source, *bases = checkpoint.sources
    manifest = Manifest(
        task=head.task,
        template=head.template,
        labels=head.tokens,
        max_tokens=max_tokens,
        weights=weights if fuse else "fp32",
        fused=fuse,
        source=source.name,
        revision=source.commit,
        base=bases[0].name if bases else None,
    )
    with replacing(output_dir, sources=[each.folder for each in checkpoint.sources]) as staged:
        if fuse:
            graph_passes.fuse(onnx_model, weights=weights, prefix=prefix, max_length=max_length)
        save_model(onnx_model, staged)
        write_config(staged, _config(checkpoint, head), manifest)
        if tokenizer_file := checkpoint.find(TOKENIZER_FILE):
            copy_tokenizer(tokenizer_file.parent, staged)
        else:
            notice(f"{source.name} has no {TOKENIZER_FILE}, so the export takes only token ids")
    return Path(output_dir)


def _fixed_start(checkpoint: Checkpoint, head: Head, max_tokens: int) -> list[int]:
    if head.template is None and not checkpoint.find(TOKENIZER_FILE):
        return []
    tokenizer_file = checkpoint.tokenizer_file()
    prompt = Prompt(tokenizer_file, head.template, task=head.task, max_tokens=max_tokens)
    return prompt.fixed_start()


def _config(checkpoint: Checkpoint, head: Head) -> dict[str, Any]:
    """The checkpoint's config, with the head that the graph has."""
    config = dict(checkpoint.config)
    if head.names:
        config.pop("num_labels", None)
        config["id2label"] = dict(enumerate(head.names))
        config["label2id"] = {name: index for index, name in enumerate(head.names)}
    if head.tokens:
        config.pop("problem_type", None)
    return config
