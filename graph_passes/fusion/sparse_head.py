"""SPLADE's head becomes SparseHead: a GEMM, ReLU, log(1 + x), and a maximum or sum over tokens."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..constants import dims, integers, scalar
from ..operators import add_operator, optional, required
from ..probing import Probe, compile_part
from ..rewriting import (
    DOMAIN,
    either_order,
    given,
    made_by,
    operand,
    remove_unused,
    replace,
)


class _Pooling(NamedTuple):
    kind: str
    reader: ir.Node  # The SumTokens or UnpackTokens through which the tokens leave the stream.
    weights: ir.Value  # One for each place.


def fuse_sparse_head(model: ir.Model, probe: Probe) -> None:
    if probe.computes_padding:  # `rows` would not tell padding apart.
        return
    for node in [*model.graph]:
        if not (pooling := _sum(node) or _maximum(probe, node)):
            continue
        x, logarithms = required(pooling.reader, "x"), 0
        while inner := _under_log1p(x):
            x, logarithms = inner, logarithms + 1
        relu = made_by(x, "Relu")
        linear = made_by(operand(relu), "Linear", DOMAIN) if relu else None
        if not linear or linear.attributes.get_string("activation") or logarithms not in (1, 2):
            continue
        if _is_mask(probe, pooling.weights):
            head = add_operator(
                node,
                "SparseHead",
                x=required(linear, "x"),
                rows=required(pooling.reader, "rows"),
                weights=required(linear, "weights"),
                bias=optional(linear, "bias"),
                pooling=pooling.kind,
                logarithms=logarithms,
            )
            replace(node.outputs[0], head.outputs[0])
    remove_unused(model)


def _sum(node: ir.Node) -> _Pooling | None:
    is_sum = (node.domain, node.op_type) == (DOMAIN, "SumTokens")
    return _Pooling("sum", node, required(node, "weights")) if is_sum else None


def _maximum(probe: Probe, node: ir.Node) -> _Pooling | None:
    if node.op_type != "ReduceMax" or not probe.is_per_row(node.outputs[0]):
        return None
    product = made_by(operand(node), "Mul")
    if not product or integers(given(node, 1)) not in ([1], [-2]):
        return None
    for tokens, weights in either_order(product):
        unpack = made_by(tokens, "UnpackTokens", DOMAIN)
        if unpack and probe.is_per_token(weights) and dims(weights)[-1] == 1:
            return None if probe.is_hidden_state(weights) else _Pooling("max", unpack, weights)
    return None


def _under_log1p(value: ir.Value) -> ir.Value | None:
    logarithm = made_by(value, "Log")
    total = made_by(operand(logarithm), "Add") if logarithm else None
    pairs = either_order(total) if total else ()
    return next((x for x, term in pairs if scalar(term) == 1), None)


def _is_mask(probe: Probe, weights: ir.Value) -> bool:
    run = compile_part(probe.graph, [weights])
    return all(
        np.array_equal(run(feeds)[0].ravel(), probe.attended(feeds).ravel())
        for feeds in probe.batches(probe.max_length)
    )
