"""Us and the peers: each engine's model, and its best settings for one request on two threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from bench import machine
from bench.models import Models
from bench.workloads import Batch
from onnxruntime_ep_amx.runtime import get_library_path

Logits = NDArray[np.float32]
Run = Callable[[Batch], Logits]
Precision = Literal["fp32", "bf16", "int8"]

OURS = "ours"
OURS_INT8 = "ours-int8"
STOCK = "onnxruntime"
STOCK_INT8 = "onnxruntime-int8"
REFERENCE = "pytorch-sdpa"


@dataclass(frozen=True)
class Engine:
    title: str
    precision: Precision
    library: str  # The module to import before the load is timed.
    model: Callable[[Models], Path]
    load: Callable[[Path], Run]
    by_default: bool = True


def load_onnxruntime(graph: Path, *, ours: bool = False, threads: int = machine.THREADS) -> Run:
    """A raw session. With `threads` at 0, ONNX Runtime chooses their number."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    if ours:
        options.register_custom_ops_library(get_library_path())
    session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    return lambda batch: np.asarray(session.run(["logits"], batch)[0])


def load_openvino(graph: Path, precision: Precision) -> Run:
    import openvino  # type: ignore[import-untyped]

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32" if precision == "fp32" else precision,
        "INFERENCE_NUM_THREADS": machine.THREADS,
        # Otherwise it runs one thread where the two CPUs are halves of one core.
        "ENABLE_HYPER_THREADING": True,
    }
    request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda batch: np.asarray(request.infer(batch)["logits"])


def load_pytorch(checkpoint: Path, precision: Precision, attention: str) -> Run:
    import torch

    from bench.torch_models import Classifier

    torch.set_num_threads(machine.THREADS)
    model = Classifier(checkpoint, "bfloat16" if precision == "bf16" else "float32", attention)

    def run(batch: Batch) -> Logits:
        with torch.inference_mode():
            return np.asarray(model(**{name: torch.from_numpy(x) for name, x in batch.items()}))

    return run


def _ours(title: str, weights: Precision) -> Engine:
    model = partial(Models.our_graph, weights=weights)
    return Engine(title, weights, "onnxruntime", model, partial(load_onnxruntime, ours=True))


def _onnxruntime(opset: int, by_default: bool = True) -> Engine:
    title = f"ONNX Runtime, opset {opset}"
    model = partial(Models.torch_graph, opset=opset)
    return Engine(title, "fp32", "onnxruntime", model, load_onnxruntime, by_default)


def _openvino(precision: Precision, opset: int, by_default: bool = True) -> Engine:
    title = f"OpenVINO {precision}, opset {opset}"
    model = partial(Models.torch_graph, opset=opset)
    load = partial(load_openvino, precision=precision)
    return Engine(title, precision, "openvino", model, load, by_default)


def _pytorch(precision: Precision, attention: str, by_default: bool = True) -> Engine:
    title = f"PyTorch {precision}, {attention}"
    load = partial(load_pytorch, precision=precision, attention=attention)
    return Engine(title, precision, "bench.torch_models", Models.checkpoint, load, by_default)


# A peer's slower graph runs only on request, to spare time and memory.
ENGINES = {
    OURS: _ours("onnxruntime-ep-amx", "bf16"),
    STOCK: _onnxruntime(23),
    "onnxruntime-opset20": _onnxruntime(20, by_default=False),
    "openvino": _openvino("fp32", 20),
    "openvino-opset23": _openvino("fp32", 23, by_default=False),
    "openvino-bf16": _openvino("bf16", 20, machine.has_bf16()),
    "openvino-bf16-opset23": _openvino("bf16", 23, by_default=False),
    REFERENCE: _pytorch("fp32", "sdpa"),
    "pytorch-eager": _pytorch("fp32", "eager"),
    "pytorch-bf16-sdpa": _pytorch("bf16", "sdpa", machine.has_bf16()),
    "pytorch-bf16-eager": _pytorch("bf16", "eager", machine.has_bf16()),
    OURS_INT8: _ours("onnxruntime-ep-amx, int8", "int8"),
    STOCK_INT8: Engine(
        "ONNX Runtime, dynamic int8",
        "int8",
        "onnxruntime",
        Models.dynamic_int8_graph,
        load_onnxruntime,
    ),
}
