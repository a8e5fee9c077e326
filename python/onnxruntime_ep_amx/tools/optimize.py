"""An existing ONNX graph to a fused folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.export.foreign import plan_foreign
from onnxruntime_ep_amx.export.sources import locate
from onnxruntime_ep_amx.export.writing import write_folder
from onnxruntime_ep_amx.graph_passes import NotFusable, Report
from onnxruntime_ep_amx.graph_passes.checks import check_valid
from onnxruntime_ep_amx.graph_passes.pipeline import DEFAULT_MAX_LENGTH
from onnxruntime_ep_amx.graph_passes.preparation.kv_cache import remove_cache
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.outdated import LAST_OUTDATED_FORMAT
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
from onnxruntime_ep_amx.stored.onnx_files import (
    find_model,
    interface,
    load_model,
)
from onnxruntime_ep_amx.stored.pad_id import pad_id_files, read_pad_id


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

    with replacing(output_dir, sources=[path, home]) as staged, _suggesting_the_provider():
        model = load_model(path)
        had_cache = remove_cache(model)
        given = interface(model)
        if MANIFEST_KEY in config and path == home / MODEL_FILE:
            model = load_model(whole_graph(home))
        check_valid(model)
        if MANIFEST_KEY in config:  # An unfused export of our own.
            plan, manifest = None, read_manifest(home)
            # Fusing mends nothing, so the new folder must not pass for a newer export.
            version = max(manifest.format_version, LAST_OUTDATED_FORMAT)
            manifest = replace(manifest, format_version=version)
            copy_tokenizer(home, staged)
        else:
            plan = plan_foreign(model, home, config, max_length)
            plan.write_tokenizer(staged)
            manifest, config = plan.manifest, plan.config
        manifest, report = write_folder(
            staged,
            model,
            config,
            replace(manifest, weights=weights, fused=True),
            given,
            is_foreign=True,
            max_length=max_length,
            pad_id=read_pad_id(pad_id_files(path)),
        )
    assert report
    if had_cache:
        log.warning(
            "The fused model has no key-value cache: it takes no `past` inputs, and gives no "
            "`present` outputs. amx.InferenceSession on the original keeps them."
        )
    _warn_of_other_theta(report, config)
    if plan and report.takes_text:
        plan.manifest = manifest
        plan.log_summary()
    return Path(output_dir)


@contextmanager
def _suggesting_the_provider() -> Iterator[None]:
    try:
        yield
    except NotFusable as error:
        raise AmxError(
            f"{error}. Nothing was written. AmxExecutionProvider can still run the matrix "
            "products of any float32 model as it is"
        ) from error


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
