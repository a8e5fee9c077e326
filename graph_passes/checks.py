"""The checks on another exporter's graph: its weights, and its outputs against the fused ones."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from onnxruntime_ep_amx.messages import AmxError

from .constants import Array, is_weight, reader
from .inputs import find_inputs
from .probing import compile_part
from .standardize import standardize

# Each ends on a token, since what a graph makes of padding there may mean nothing.
ROWS = ("11", "1" * 13, "1" * 14, "0000111111111", "1110011111111", "1" * 75)


def check_finite(model: ir.Model) -> None:
    """A few rows of tokens would not meet a bad row of the embedding."""
    for name, value in model.graph.initializers.items():
        is_parameter = is_weight(value, rank=1) or is_weight(value, rank=2)
        # A lone infinity is what a mask is filled with.
        if is_parameter and (array := reader(value)()).size > 1 and not np.isfinite(array).all():
            raise AmxError(f"The weight `{name}` holds values that are not finite")


def distances(original: ir.Model, fused: ort.InferenceSession) -> dict[str, float]:
    """Each output's relative L2 distance from the original's, which is computed in float32."""
    standardize(original)
    graph = original.graph
    inputs = find_inputs(graph)
    run_original = compile_part(graph, graph.outputs)
    names = [str(output.name) for output in graph.outputs]
    pairs: dict[str, list[Array]] = {name: [] for name in names}
    # One row at a time: ONNX Runtime cannot run PyTorch's opset 23 graphs on more.
    for row in ROWS:
        feeds = inputs.feeds(row)
        attended = feeds[inputs.mask] != 0
        results = fused.run(names, {value.name: array for value, array in feeds.items()})
        for name, expected, actual in zip(names, run_original(feeds), results, strict=True):
            if not attended.all() and np.isnan(expected).any():
                continue  # A graph may let padding, which sees no key, poison its row.
            if expected.ndim == 3 and expected.shape[:2] == attended.shape:
                expected, actual = expected[attended], actual[attended]
            pairs[name].append(np.array([expected.ravel(), actual.ravel()], np.float64))
    return {name: _distance(*np.concatenate(pairs[name], axis=1)) for name in names}


def _distance(expected: Array, actual: Array) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))
