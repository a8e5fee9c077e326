"""The checks on another exporter's graph: its weights, and its outputs against the fused ones."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import CheckerPass

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.onnx_files import INLINE_BELOW_BYTES

from .constants import Array, reader, stored
from .inputs import ATTENDED, Inputs, Text, find_inputs
from .preparation.contrib import UNOFFICIAL, lower_contrib
from .preparation.quantized_activations import dequantize_activations
from .preparation.quantized_weights import dequantize_weights
from .preparation.standardize import standardize
from .probing import compile_part
from .report import Report
from .rewriting import CONTRIB, NotFusable, nodes_of

WHOLE_ROWS = ("11", "1" * 13, "1" * 14, "1" * 75)
# A graph need only make sense of the padding that its kind of model is trained with.
PADDED_BEFORE_THE_END = ("0000111111111", "111MM11111111")
PADDED_AT_THE_END = ("1111111110000", "111MMMMMMMMMM")
ATTENDED_PADDING = ("111111111PPPP", "111PPPPPPPPPP")

Run = Callable[[list[str], dict[str | None, Array]], list[Array]]  # As a session's.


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
    # The checker lets pass whatever is in a domain that it does not know.
    unofficial = nodes_of(model.graph, *UNOFFICIAL)
    model.opset_imports.setdefault(CONTRIB, 1)
    for node in unofficial:
        node.domain = CONTRIB
    try:
        model.graph.sort()  # ONNX Runtime takes any order, and its fp16 converter relies on that.
        CheckerPass()(model)
    except Exception as error:  # The checker's own errors, and those of serializing for it.
        raise AmxError(f"The graph is not valid ONNX: {error}") from error
    finally:
        for node in unofficial:
            node.domain = ""


def check_clipping(original: ir.Model, report: Report, harmless: float) -> None:
    """A QuantizeLinear clips, and we do not. A model may have been trained to rely on that.

    Calibrated ranges clip a little by accident, which counts for nothing beside the rounding.
    """
    if not nodes_of(original.graph, "QuantizeLinear"):
        return
    stock = original.clone()
    standardize(stock)
    unclipped = stock.clone()
    dequantize_activations(unclipped)
    clipping = distances(original.clone(), _runner(unclipped.graph), report, saturate=True)
    if excess := {name: x for name, x in clipping.items() if not x <= harmless}:
        rounding = distances(original.clone(), _runner(stock.graph), report, saturate=True)
        for name, distance in excess.items():
            if not distance <= rounding[name]:
                raise NotFusable(
                    f"its QuantizeLinear nodes clip too much to be left out: that moves `{name}` "
                    f"by {distance:.1%}, and their rounding by {rounding[name]:.1%}"
                )


def distances(
    original: ir.Model, run: Run, report: Report, *, saturate: bool = False
) -> dict[str, float]:
    """Each output's relative L2 distance from the original's, which is computed in float32.

    ONNX Runtime decodes its quantized weights. Its activations are not rounded, and are clipped
    only with `saturate`.
    """
    standardize(original)
    dequantize_activations(original, saturate=saturate)
    graph = original.graph
    lowered = original.clone()
    dequantize_weights(lowered)
    lower_contrib(lowered)
    inputs = find_inputs(lowered.graph)
    run_original = _runner(graph)
    names = [str(output.name) for output in graph.outputs]
    pairs: dict[str, list[Array]] = {name: [] for name in names}
    # This operator takes padding at the end only, and leaves its results there unspecified.
    by_lengths = bool(nodes_of(graph, "GroupQueryAttention", domain=CONTRIB))
    # One row at a time: ONNX Runtime cannot run PyTorch's opset 23 graphs on more.
    for row in _rows(inputs, report, by_lengths):
        given = inputs.feeds(row)
        feeds = {value.name: array for value, array in given.items()}
        computed = attended = np.array([[kind in ATTENDED for kind in row]])
        if report.shows_padding and not by_lengths:  # All but the places that may repeat another.
            computed = attended | (given[inputs.main] != report.pad_id)
        originals = run_original(names, feeds)
        for name, expected, actual in zip(names, originals, run(names, feeds), strict=True):
            if not attended.all() and np.isnan(expected).any():
                continue  # A graph may let padding, which sees no key, poison its row.
            if not attended.all() and expected.shape[:2] == attended.shape:
                expected, actual = expected[computed], actual[computed]
            pairs[name].append(np.array([expected.ravel(), actual.ravel()], np.float64))
    return {name: _distance(*np.concatenate(pairs[name], axis=1)) for name in names}


def _runner(graph: ir.Graph) -> Run:
    """It gives all outputs."""
    run = compile_part(graph, graph.outputs)
    return lambda _, feeds: run({value: feeds[value.name] for value in graph.inputs})


def _rows(inputs: Inputs, report: Report, by_lengths: bool) -> list[str]:
    if not isinstance(inputs, Text):
        return list(WHOLE_ROWS[:2])
    reads_the_end = report.causal or any(kind.startswith("last") for kind in report.pooling)
    at_the_end = by_lengths or report.pads_at_the_end or not reads_the_end
    padded = PADDED_AT_THE_END if at_the_end else PADDED_BEFORE_THE_END
    padded = padded if inputs.mask else ATTENDED_PADDING
    # Given positions advance by up to two a token.
    longest = (report.max_length - 1) // 2 if inputs.positions else report.max_length
    return [row[:longest] for row in WHOLE_ROWS] + [row for row in padded if len(row) <= longest]


def _distance(expected: Array, actual: Array) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))
