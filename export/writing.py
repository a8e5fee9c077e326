"""The one way from a standard graph to the disk, for `export`, `optimize` and the drop-in."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxruntime_ep_amx.export.tasks import find_task
from onnxruntime_ep_amx.graph_passes import Report, fuse
from onnxruntime_ep_amx.graph_passes.checks import check_clipping, distances
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.checksums import compute_checksums
from onnxruntime_ep_amx.stored.folder import TOKENIZER_FILE, read_json, write_config
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.stored.onnx_files import keep_interface, save_model
from onnxruntime_ep_amx.text.encoding import Encoder

# The relative L2 distance that rounding explains. A run all in bf16 moves a real model's hidden
# states by up to 5%, and int8 weights err about three times as much as bf16 ones on logits.
# int4 errs seven times as much as int8, and unrelated outputs are 1.4 apart.
TOLERANCES = {"bf16": 0.05, "int8": 0.15, "int4": 0.5}


def fuse_and_save(
    model: ir.Model,
    folder: Path,
    *,
    is_foreign: bool,
    after_fusing: Callable[[ir.Model, Report], None] = lambda *_: None,
    **options: Any,
) -> Report:
    """`options` are those of `fuse`.

    A graph that was given to us keeps its results at padding, and is compared with what was saved.
    """
    fused = model.clone() if is_foreign else model
    options.setdefault("zero_padding", not is_foreign)
    report = fuse(fused, **options)
    after_fusing(fused, report)
    path = save_model(fused, folder)
    if is_foreign:
        _check_against_original(model, path, report)
    return report


def write_folder(
    folder: Path,
    model: ir.Model,
    config: Mapping[str, Any],
    manifest: Manifest,
    interface: Collection[str | None],
    *,
    is_foreign: bool = False,
    **options: Any,
) -> tuple[Manifest, Report | None]:
    """Fills a folder that has its tokenizer. `model.onnx` gets the names of `interface`."""
    tokenizer = folder / TOKENIZER_FILE
    # The ids that every input will start with. This also refuses a prompt that cannot be used.
    start = Encoder(tokenizer, manifest).fixed_start() if tokenizer.exists() else []
    report = None
    if manifest.fused:
        options |= {"weights": manifest.weights, "prefix": start if manifest.causal else []}
        report = fuse_and_save(model, folder, is_foreign=is_foreign, **options)
        if is_foreign:  # Its graph knows better than the files beside it.
            limit = min(manifest.token_limit or report.max_length, report.max_length)
            length = min(manifest.max_tokens, limit)
            manifest = replace(manifest, causal=report.causal, token_limit=limit, max_tokens=length)
    else:
        save_model(model, folder)
    keep_interface(folder, interface)
    if tokenizer.exists() and find_task(manifest.task).cuts_texts:
        _write_truncation(tokenizer, manifest)
    write_config(folder, config, replace(manifest, checksums=compute_checksums(folder)))
    return manifest, report


def _check_against_original(original: ir.Model, fused: Path, report: Report) -> None:
    weights = report.weights
    check_clipping(original, report, harmless=TOLERANCES["bf16"])
    for name, distance in distances(original, open_session(fused).run, report).items():
        if not distance <= TOLERANCES[weights]:
            raise AmxError(
                f"The fused model's `{name}` is {distance:.1%} away from the original's, and "
                f"{weights} weights explain at most {TOLERANCES[weights]:.0%}: nothing was written"
            )
        log.info(f"Checked against the original: `{name}` is within {distance:.2%} (relative L2).")


def _write_truncation(tokenizer: Path, manifest: Manifest) -> None:
    """For hosts that load tokenizer.json and nothing else."""
    truncation = {
        "direction": manifest.truncation_side.capitalize(),
        "max_length": manifest.max_tokens,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    content = read_json(tokenizer) | {"truncation": truncation}
    tokenizer.write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
