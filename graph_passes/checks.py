"""The checks on another exporter's graph: its weights, and its outputs against the fused ones."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import CheckerPass

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.onnx_files import INLINE_BELOW_BYTES

from .constants import Array, reader, stored
from .inputs import find_inputs
from .probing import compile_part
from .standardize import standardize

# Each ends on a token, since what a graph makes of padding there may mean nothing.
ROWS = ("11", "1" * 13, "1" * 14, "0000111111111", "1110011111111", "1" * 75)


def check_valid(model: ir.Model) -> None:
    """The passes take a well-formed graph for granted, and probes meet few rows of an embedding."""
    for name, value in model.graph.initializers.items():
        try:
            array = reader(value)()
        except ValueError as error:
            raise AmxError(f"The weight `{name}` is damaged: {error}") from error
        # A lone infinity is what a mask is filled with.
        if stored(value) is not None and array.size > 1 and not np.isfinite(array).all():
            raise AmxError(f"The weight `{name}` holds values that are not finite")
        # The checker is shown only the small initializers, and cannot find them on disk.
        if array.nbytes < INLINE_BELOW_BYTES:
            value.const_value = ir.tensor(array.copy(), name=name)
    try:
        CheckerPass()(model)
    except Exception as error:  # The checker's own errors, and those of serializing for it.
        raise AmxError(f"The graph is not valid ONNX: {error}") from error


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
