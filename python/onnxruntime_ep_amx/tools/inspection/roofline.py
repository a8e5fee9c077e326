"""What this machine can do at best, measured: the limits that an operator is held against."""

from dataclasses import dataclass
from timeit import repeat

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx._native import DOMAIN
from onnxruntime_ep_amx.running.provider import PROVIDER
from onnxruntime_ep_amx.running.runtime import get_library_path
from onnxruntime_ep_amx.tools.inspection.costs import Cost

_ROWS, _WIDTH = 512, 1024
_STREAMED_ROWS = 65_536  # 256 MiB, which is past the caches.


@dataclass(frozen=True)
class Roofline:
    our_operations: float  # All are per second.
    stock_operations: float
    bytes: float

    def bound(self, provider: str, cost: Cost) -> str:
        """Which would take longer at the machine's best: the arithmetic, or the traffic."""
        if cost.bytes == 0:
            return "neither"
        peak = self.our_operations if provider == PROVIDER else self.stock_operations
        return "compute" if cost.operations / peak > cost.bytes / self.bytes else "memory"


def measure_roofline(threads: int, weight_format: str) -> Roofline:
    weights = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
    packed = _native.pack_weights(weights, weight_format)
    operations = 2 * _ROWS * weights.size
    stream = np.ones((_STREAMED_ROWS, _WIDTH), np.float32)
    return Roofline(
        operations / _seconds(f"{DOMAIN}.Linear", weights[:_ROWS], packed, threads),
        operations / _seconds("MatMul", weights[:_ROWS], weights, threads),
        stream.nbytes / _seconds("ReduceSum", stream, np.array([1]), threads),
    )


def _seconds(
    operator: str, x: NDArray[np.float32], constant: NDArray[np.generic], threads: int
) -> float:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20, "{DOMAIN}": 1]>
        probe (float[N, K] x) => (float[N, M] y) {{ y = {operator}(x, constant) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(constant, "constant"))
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(get_library_path())
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return min(repeat(lambda: session.run(None, {"x": x}), number=1, repeat=8))
