"""A GEMM with constant weights, and its bias, becomes Linear."""

import numpy as np
import onnx_ir as ir

from ..building import Before
from ..constants import add_matrix, dims, is_weight
from ..inputs import Text
from ..joining import joined
from ..operators import add_operator, required
from ..preparation.idle_nodes import remove_idle_nodes
from ..probing import Probe
from ..rewriting import PADDED, made_by, nodes_of, operand, remove_unused, replace
from .bias import absorb_biases
from .movement import moved, numbered
from .scaling import absorb_layer_scales


def recognise_gemms(model: ir.Model, probe: Probe) -> None:
    for node in nodes_of(model.graph, "MatMul", "Gemm"):
        scaled = any(node.attributes.get_float(name, 1.0) != 1.0 for name in ("alpha", "beta"))
        plain = not scaled and not node.attributes.get_int("transA", 0)
        if plain and is_weight(operand(node, 1), rank=2) and probe.is_hidden_state(operand(node)):
            _recognise(probe, node)
    remove_idle_nodes(model, probe)
    absorb_biases(model, "Linear")
    absorb_layer_scales(model)
    for linear in nodes_of(model.graph, "Linear", domain=PADDED):
        _split(linear)
    remove_unused(model)


def _recognise(probe: Probe, node: ir.Node) -> None:
    x, weights, (result,) = operand(node), operand(node, 1), node.outputs
    # Gemm takes two axes, so tokens are flattened for it.
    if (flat := made_by(x, "Reshape")) and dims(x)[:-1] == (probe.batch * probe.length,):
        x = operand(flat) if dims(operand(flat))[-1] == dims(x)[-1] else x
    if not (probe.is_per_token(x) or probe.is_per_row(x)):
        return
    width, transpose = dims(result)[-1], not node.attributes.get_int("transB", 0)
    rows = _tied_table(probe, weights) or add_matrix(probe.graph, "weights", weights, transpose)
    (y,) = add_operator(node, "Linear", PADDED, x=x, weights=rows).outputs
    y.dtype, y.shape = ir.DataType.FLOAT, ir.Shape([*dims(x)[:-1], width])
    op = Before(node)
    if bias := (*node.inputs, None)[2]:
        y, shape = op.Add(y, bias), y.shape
        y.dtype, y.shape = ir.DataType.FLOAT, shape
    replace(result, y if y.shape == result.shape else op.Reshape(y, [-1, width]))


def _tied_table(probe: Probe, weights: ir.Value) -> ir.Value | None:
    """The embedding table, if a language model's head is its transpose."""
    transpose = made_by(weights, "Transpose")
    if not (transpose and probe.logits_mask and isinstance(probe.inputs, Text)):
        return None
    table = operand(transpose)
    return table if table is operand(probe.inputs.embedding) else None


def _split(linear: ir.Node) -> None:
    """One GEMM that is cut into gate and up, or Q, K and V, becomes one for each part."""
    (result,) = linear.outputs
    users = result.consumers()
    if result.is_graph_output() or any(user.op_type not in ("Slice", "Split") for user in users):
        return
    places, chosen = numbered(result), {}
    for part in (part for user in users for part in user.outputs):
        taken = moved(part, places)
        if taken is None or not taken.size or taken.shape[:-1] != places.shape[:-1]:
            return
        chosen[part] = taken.reshape(-1, taken.shape[-1])[0]
        if not np.array_equal(taken, places[..., chosen[part] % places.shape[-1]]):
            return
    for part, rows in chosen.items():
        node = add_operator(
            linear,
            "Linear",
            PADDED,
            x=required(linear, "x"),
            weights=joined("weights", [(linear, rows)]),
            bias=joined("bias", [(linear, rows)]),
        )
        replace(part, node.outputs[0])
