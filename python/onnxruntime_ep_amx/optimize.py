"""An existing ONNX graph to a fused folder."""

import dataclasses
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxruntime_ep_amx.folder import (
    CONFIG_FILE,
    MANIFEST_KEY,
    TOKENIZER_FILE,
    Manifest,
    StrPath,
    copy_tokenizer,
    read_config,
    read_manifest,
    replacing,
    write_config,
)
from onnxruntime_ep_amx.graph_passes import NotFusable, Report, fuse
from onnxruntime_ep_amx.graph_passes.checks import check_valid, distances
from onnxruntime_ep_amx.graph_passes.pipeline import DEFAULT_MAX_LENGTH
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.onnx_files import find_model, load_model, save_model
from onnxruntime_ep_amx.prompts import Prompt
from onnxruntime_ep_amx.sessions import open_session

# The relative L2 distance that rounding explains. A run all in bf16 moves a real model's hidden
# states by up to 5%, and int8 weights err about three times as much as bf16 ones on logits.
TOLERANCES = {"bf16": 0.05, "int8": 0.15}


def optimize_model(source: StrPath, output_dir: StrPath, *, weights: str = "bf16") -> Path:
    """Fuse a Qwen3, Qwen2 or Llama classifier or feature extractor, and return its new folder.

    Args:
        source: An .onnx file, or a folder with one. The tokenizer and config beside it are kept.
        output_dir: A new or empty folder, or an earlier export, which is replaced.
        weights: bf16 or int8.
    """
    path = find_model(source)
    # On the hub, graphs lie in onnx/, below their tokenizer and config.
    nested = path.parent.name == "onnx" and not (path.parent / CONFIG_FILE).exists()
    home = path.parent.parent if nested else path.parent
    config = read_config(home) if (home / CONFIG_FILE).exists() else {}
    earlier = read_manifest(home) if MANIFEST_KEY in config else None
    max_length = config.get("max_position_embeddings", DEFAULT_MAX_LENGTH)
    if not isinstance(max_length, int) or max_length < 1:
        raise AmxError(f"{home / CONFIG_FILE} has a bad max_position_embeddings: {max_length!r}")

    with replacing(output_dir, sources=[path, home]) as staged:
        original = load_model(path)
        check_valid(original)
        model = original.clone()
        prefix = _fixed_start(home, earlier)
        try:
            report = fuse(model, weights=weights, prefix=prefix, max_length=max_length)
        except NotFusable as error:
            raise AmxError(
                f"{error}. Nothing was written. AmxExecutionProvider can still run the matrix "
                "products of any float32 model as it is"
            ) from error
        _warn_of_other_theta(report, config)
        _check(original, save_model(model, staged), weights)

        manifest = earlier or Manifest(
            task="classify" if report.fused["Head"] else "embed",
            max_tokens=min(Manifest.max_tokens, max_length),
        )
        config = _with_output_width(config, model, manifest.task)
        write_config(staged, config, dataclasses.replace(manifest, weights=weights, fused=True))
        copy_tokenizer(home, staged)
        if not (staged / TOKENIZER_FILE).exists():
            notice(f"{home} has no {TOKENIZER_FILE}, so the new folder takes only token ids")
    return Path(output_dir)


def _fixed_start(home: Path, manifest: Manifest | None) -> list[int]:
    """An unfused export of our own has a template."""
    if not manifest or not (home / TOKENIZER_FILE).exists():
        return []
    prompt = Prompt(
        home / TOKENIZER_FILE, manifest.template, task=manifest.task, max_tokens=manifest.max_tokens
    )
    return prompt.fixed_start()


def _warn_of_other_theta(report: Report, config: dict[str, Any]) -> None:
    parameters = config.get("rope_parameters")
    declared = (parameters if isinstance(parameters, dict) else config).get("rope_theta")
    actual = report.rope_theta
    # A table that was rounded to bf16 tells its theta to within 2%.
    if actual and isinstance(declared, int | float) and abs(actual - declared) > 0.05 * actual:
        notice(
            f"Warning: the graph's rotary table has theta {float(f'{actual:.3g}'):,.0f}, but "
            f"{CONFIG_FILE} says {declared:,.0f}. The fused model computes what the graph does, so "
            "neither matches the checkpoint. transformers 4 exports such a graph from a config "
            "that version 5 saved: use `ort-amx export` on the checkpoint instead."
        )


def _with_output_width(config: dict[str, Any], model: ir.Model, task: str) -> dict[str, Any]:
    """The task classes need the labels, or the width, even of a graph that came with no config."""
    shape = model.graph.outputs[0].shape
    width = shape[-1] if shape else None
    if not isinstance(width, int):
        return config
    if task == "embed":
        return {"hidden_size": width} | config
    # transformers leaves its default, two numbered labels, out of the file.
    if len(config.get("id2label") or range(2)) == width:
        return config
    notice(f"No {CONFIG_FILE} names the graph's {width} labels, so they are numbered")
    names = [f"LABEL_{index}" for index in range(width)]
    ids = {name: index for index, name in enumerate(names)}
    return config | {"id2label": dict(enumerate(names)), "label2id": ids}


def _check(original: ir.Model, fused: Path, weights: str) -> None:
    for name, distance in distances(original, open_session(fused)).items():
        if not distance <= TOLERANCES[weights]:
            raise AmxError(
                f"The fused model's `{name}` is {distance:.1%} away from the original's, and "
                f"{weights} weights explain at most {TOLERANCES[weights]:.0%}: nothing was written"
            )
        notice(f"Checked against the original: `{name}` is within {distance:.2%} (relative L2).")
