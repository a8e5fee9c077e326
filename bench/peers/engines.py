"""Us and the peers: each engine's model, and its best settings for one request on two threads."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bench.harness import machine
from bench.inputs.models import Models
from bench.inputs.workloads import Batch
from onnxruntime_ep_amx.running.runtime import get_library_path

Output = NDArray[np.float32]
Run = Callable[[Batch], Output]
Precision = Literal["fp32", "bf16", "int8"]

OURS = "ours"
OURS_INT8 = "ours-int8"


def _always(_: Models) -> bool:
    return True


@dataclass(frozen=True)
class Engine:
    title: str
    precision: Precision
    library: str  # The module to import before the load is timed.
    model: Callable[[Models], Path]
    load: Callable[[Path], Run]
    takes: Callable[[Models], bool] = _always
    by_default: Callable[[Models], bool] = _always


def load_onnxruntime(graph: Path, *, ours: bool = False, threads: int = machine.THREADS) -> Run:
    """A raw session. With `threads` at 0, ONNX Runtime chooses their number."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if ours:
        options.register_custom_ops_library(get_library_path())
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    first_output = [session.get_outputs()[0].name]
    has_types = any(value.name == "token_type_ids" for value in session.get_inputs())

    def run(batch: Batch) -> Output:
        if has_types:
            batch = batch | {"token_type_ids": np.zeros_like(batch["input_ids"])}
        output = np.asarray(session.run(first_output, batch)[0])
        return _pool(output, batch) if output.ndim == 3 else output

    return run


def load_openvino(graph: Path, arithmetic: Precision) -> Run:
    """`arithmetic` is that of everything but the int8 GEMMs."""
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32" if arithmetic == "fp32" else arithmetic,
        "INFERENCE_NUM_THREADS": machine.THREADS,
        # Otherwise it runs one thread where the two CPUs are halves of one core.
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda batch: np.asarray(request.infer(batch, share_inputs=True)[0])


def load_pytorch(checkpoint: Path, precision: Precision, attention: str) -> Run:
    import torch

    from bench.inputs import torch_models

    torch.set_num_threads(machine.THREADS)
    dtype = "bfloat16" if precision == "bf16" else "float32"
    return partial(torch_models.run, torch_models.load(checkpoint, dtype, attention))


def load_ctranslate2(folder: Path, precision: Precision) -> Run:
    """It takes each text at its own length, and deals with the padding itself."""
    import ctranslate2

    is_encoder = json.loads((folder / "config.json").read_text())["loader"] == "BertLoader"
    model = (ctranslate2.Encoder if is_encoder else ctranslate2.Generator)(
        str(folder),
        compute_type="int8" if precision == "int8" else "float32",
        intra_threads=machine.THREADS,
    )

    def run(batch: Batch) -> Output:
        lengths = batch["attention_mask"].sum(axis=1)
        rows = [ids[:n].tolist() for ids, n in zip(batch["input_ids"], lengths, strict=True)]
        if is_encoder:
            return _pool(np.asarray(model.forward_batch(rows).last_hidden_state), batch)
        return np.asarray(np.asarray(model.forward_batch(rows))[np.arange(len(rows)), lengths - 1])

    return run


def _pool(states: Output, batch: Batch) -> Output:
    """The mean of the tokens at unit length, for a peer that gives each token's state."""
    sums = (batch["attention_mask"].astype(np.float32)[:, None] @ states)[:, 0]
    return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))


def _is_encoder(models: Models) -> bool:
    return models.is_encoder


def _never(_: Models) -> bool:
    return False


def _suits(precision: Precision) -> Callable[[Models], bool]:
    """A decoder's engines do not all fit in memory, and bf16 beats fp32 where the CPU has it."""
    if precision == "bf16":
        return lambda _: machine.has_bf16()
    return lambda models: models.is_encoder or not machine.has_bf16()


def _ours(title: str, weights: Precision) -> Engine:
    model = partial(Models.our_graph, weights=weights)
    return Engine(title, weights, "onnxruntime", model, partial(load_onnxruntime, ours=True))


def _onnxruntime(
    variant: str, model: Callable[[Models], Path], **limits: Callable[[Models], bool]
) -> Engine:
    precision: Precision = "int8" if "int8" in variant else "fp32"
    title = f"ONNX Runtime, {variant}"
    return Engine(title, precision, "onnxruntime", model, load_onnxruntime, **limits)


def _openvino(precision: Precision, source: str, model: Callable[[Models], Path]) -> Engine:
    title = f"OpenVINO {precision}, {source}"
    load = partial(load_openvino, arithmetic=precision)
    return Engine(title, precision, "openvino", model, load, by_default=_suits(precision))


def _nncf(recipe: str, arithmetic: Precision, model: Callable[[Models], Path]) -> Engine:
    title = f"OpenVINO, NNCF's {recipe} with {arithmetic}"
    load = partial(load_openvino, arithmetic=arithmetic)
    by_default = _suits("bf16") if arithmetic == "bf16" else _always
    return Engine(title, "int8", "openvino", model, load, by_default=by_default)


def _pytorch(precision: Precision, attention: str) -> Engine:
    title = f"PyTorch {precision}, {attention}"
    load = partial(load_pytorch, precision=precision, attention=attention)
    by_default = _suits(precision) if attention == "sdpa" else _never
    library = "bench.inputs.torch_models"
    return Engine(title, precision, library, Models.checkpoint, load, by_default=by_default)


def _ctranslate2(precision: Precision) -> Engine:
    return Engine(
        f"CTranslate2 {precision}",
        precision,
        "ctranslate2",
        Models.ctranslate2_folder,
        partial(load_ctranslate2, precision=precision),
        takes=lambda models: models.config["model_type"] in ("bert", "qwen3"),
        by_default=_always if precision == "int8" else _suits(precision),
    )


_OPSET_20, _OPSET_23 = (partial(Models.torch_graph, opset=opset) for opset in (20, 23))
ENGINES = {
    OURS: _ours("Ours", "bf16"),
    "onnxruntime": _onnxruntime("opset 23", _OPSET_23),
    "onnxruntime-opset20": _onnxruntime("opset 20", _OPSET_20, by_default=_is_encoder),
    "onnxruntime-optimized": _onnxruntime("optimized", Models.optimized_graph, takes=_is_encoder),
    "openvino": _openvino("fp32", "from ONNX", _OPSET_20),
    "openvino-converted": _openvino("fp32", "converted", Models.openvino_graph),
    "openvino-bf16": _openvino("bf16", "from ONNX", _OPSET_20),
    "openvino-bf16-converted": _openvino("bf16", "converted", Models.openvino_graph),
    "ctranslate2": _ctranslate2("fp32"),
    "pytorch-sdpa": _pytorch("fp32", "sdpa"),
    "pytorch-eager": _pytorch("fp32", "eager"),
    "pytorch-bf16-sdpa": _pytorch("bf16", "sdpa"),
    "pytorch-bf16-eager": _pytorch("bf16", "eager"),
    OURS_INT8: _ours("Ours, int8", "int8"),
    "onnxruntime-int8": _onnxruntime("dynamic int8", Models.dynamic_int8_graph),
    "nncf-static": _nncf("static int8", "fp32", Models.nncf_static_graph),
    "nncf-static-bf16": _nncf("static int8", "bf16", Models.nncf_static_graph),
    "nncf-weights": _nncf("int8 weights", "fp32", Models.nncf_weights_graph),
    "nncf-weights-bf16": _nncf("int8 weights", "bf16", Models.nncf_weights_graph),
    "ctranslate2-int8": _ctranslate2("int8"),
}
