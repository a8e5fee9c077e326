"""An existing ONNX graph to a fused folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxruntime_ep_amx.export.describing.summary import log_summary
from onnxruntime_ep_amx.export.foreign import describe_graph
from onnxruntime_ep_amx.export.sources import locate
from onnxruntime_ep_amx.export.writing import cached_prefix, write_manifest, write_truncation
from onnxruntime_ep_amx.graph_passes import NotFusable, Report, fuse
from onnxruntime_ep_amx.graph_passes.checks import check_valid, distances
from onnxruntime_ep_amx.graph_passes.pipeline import DEFAULT_MAX_LENGTH
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.outdated import LAST_OUTDATED_FORMAT
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import (
    CONFIG_FILE,
    MANIFEST_KEY,
    MODEL_FILE,
    StrPath,
    copy_tokenizer,
    read_config,
    read_manifest,
    replacing,
    whole_graph,
)
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.stored.onnx_files import (
    find_model,
    interface,
    keep_interface,
    load_model,
    save_model,
)
from onnxruntime_ep_amx.stored.pad_id import pad_id_files, read_pad_id

# The relative L2 distance that rounding explains. A run all in bf16 moves a real model's hidden
# states by up to 5%, and int8 weights err about three times as much as bf16 ones on logits.
# int4 errs seven times as much as int8, and unrelated outputs are 1.4 apart.
TOLERANCES = {"bf16": 0.05, "int8": 0.15, "int4": 0.5}


def optimize_model(
    source: StrPath, output_dir: StrPath, *, weights: str = "bf16", revision: str | None = None
) -> Path:
    """Fuse another exporter's classifier or feature extractor, and return its new folder.

    Args:
        source: An .onnx file, a folder with one, or a hub name. The tokenizer and config beside
            the graph are kept.
        output_dir: A new or empty folder, or an earlier export, which is replaced.
        weights: bf16, int8 or int4.
        revision: A branch, tag or commit of a model on the hub.
    """
    path = find_model(_fetched(source, revision))
    # On the hub, graphs lie in onnx/, below their tokenizer and config.
    nested = path.parent.name == "onnx" and not (path.parent / CONFIG_FILE).exists()
    home = path.parent.parent if nested else path.parent
    check_weights(path.parent)  # Or else damage would be given new checksums.
    config = read_config(home) if (home / CONFIG_FILE).exists() else {}
    max_length = config.get("max_position_embeddings", DEFAULT_MAX_LENGTH)
    if not isinstance(max_length, int) or max_length < 1:
        raise AmxError(f"{home / CONFIG_FILE} has a bad max_position_embeddings: {max_length!r}")

    with replacing(output_dir, sources=[path, home]) as staged:
        original = load_model(path)
        given = interface(original)
        if MANIFEST_KEY in config and path == home / MODEL_FILE:
            original = load_model(whole_graph(home))
        check_valid(original)
        described = None
        if MANIFEST_KEY in config:  # An unfused export of our own.
            manifest = read_manifest(home)
            # Fusing mends nothing, so the new folder must not pass for a newer export.
            version = max(manifest.format_version, LAST_OUTDATED_FORMAT)
            description: Manifest = replace(manifest, format_version=version)
            copy_tokenizer(home, staged)
        else:
            described = describe_graph(original, home, config, max_length)
            described.write_tokenizer(staged)
            description, config = described.description, described.config
        model = original.clone()
        prefix, pad_id = cached_prefix(staged, description), read_pad_id(pad_id_files(path))
        try:
            report = fuse(
                model, weights=weights, prefix=prefix, max_length=max_length, pad_id=pad_id
            )
        except NotFusable as error:
            raise AmxError(
                f"{error}. Nothing was written. AmxExecutionProvider can still run the matrix "
                "products of any float32 model as it is"
            ) from error
        _warn_of_other_theta(report, config)
        check_against_original(original, save_model(model, staged), report)
        keep_interface(staged, given)
        limit = min(description.token_limit or report.max_length, report.max_length)
        length = min(description.max_tokens, limit)
        description = replace(
            description, causal=report.causal, token_limit=limit, max_tokens=length
        )
        write_truncation(staged, description)
        write_manifest(staged, config, description, weights=weights, fused=True)
    if described and report.takes_text:
        log_summary(description, described.head.names, described.notes)
    return Path(output_dir)


def _fetched(source: StrPath, revision: str | None) -> StrPath:
    if Path(source).is_file() or Path(source).suffix.lower() == ".onnx":
        if revision is not None:
            raise AmxError(f"A revision applies to a model on the hub, and {source} is a file")
        return source
    repository = locate(source, revision)
    repository.download(f"{MODEL_FILE}*", f"onnx/{MODEL_FILE}*")  # With its external data.
    return repository.folder


def _warn_of_other_theta(report: Report, config: dict[str, Any]) -> None:
    parameters = config.get("rope_parameters")
    declared = (parameters if isinstance(parameters, dict) else config).get("rope_theta")
    actual = report.rope_theta
    # A table that was rounded to bf16 tells its theta to within 2%.
    if actual and isinstance(declared, int | float) and abs(actual - declared) > 0.05 * actual:
        log.warning(
            f"Warning: the graph's rotary table has theta {float(f'{actual:.3g}'):,.0f}, but "
            f"{CONFIG_FILE} says {declared:,.0f}. The fused model computes what the graph does, so "
            "neither matches the checkpoint. transformers 4 exports such a graph from a config "
            "that version 5 saved: use `ort-amx export` on the checkpoint instead."
        )


def check_against_original(original: ir.Model, fused: Path, report: Report) -> None:
    weights = report.weights
    for name, distance in distances(original, open_session(fused), report).items():
        if not distance <= TOLERANCES[weights]:
            raise AmxError(
                f"The fused model's `{name}` is {distance:.1%} away from the original's, and "
                f"{weights} weights explain at most {TOLERANCES[weights]:.0%}: nothing was written"
            )
        log.info(f"Checked against the original: `{name}` is within {distance:.2%} (relative L2).")
