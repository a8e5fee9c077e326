"""RMSNorm and LayerNorm, spelled out or as standard operators, become RmsNorm and LayerNorm."""

import onnx_ir as ir
from onnxscript.rewriter.pattern import OrValue

from .. import building
from ..constants import add_vector, dims, integers, is_weight, scalar
from ..operators import add_operator, required
from ..probing import Probe
from ..rewriting import (
    PADDED,
    Builder,
    Matcher,
    Pattern,
    made_by,
    nodes_of,
    operand,
    remove_unused,
    replace,
    rewrite,
)
from .bias import absorb_biases


def recognise_norms(model: ir.Model, probe: Probe) -> None:
    _spelled_out(model, probe)
    graph = model.graph
    for node in nodes_of(graph, "RMSNormalization", "LayerNormalization"):
        x, gain, bias = operand(node), operand(node, 1), (*node.inputs, None)[2]
        centred = node.op_type == "LayerNormalization"
        if node.attributes.get_int("axis", -1) not in (-1, len(dims(x)) - 1):
            continue
        if not all(_fits(probe, x, weight) for weight in (gain, bias) if weight):
            continue
        if centred and not (probe.is_per_token(x) or probe.is_per_row(x)):
            continue
        norm = add_operator(
            node,
            "LayerNorm" if centred else "RmsNorm",
            PADDED,
            x=x,
            gain=add_vector(graph, "gain", gain),
            bias=bias and add_vector(graph, "bias", bias),
            epsilon=node.attributes.get_float("epsilon", 1e-5),
        )
        replace(node.outputs[0], norm.outputs[0])

    # Spelled out, LayerNorm is the RMSNorm of a value less its mean.
    for node in nodes_of(graph, "RmsNorm", domain=PADDED):
        less = made_by(required(node, "x"), "Sub")
        if not less or not _is_mean(operand(less, 1), x := operand(less)):
            continue
        if probe.is_per_token(x) or probe.is_per_row(x):
            gain, epsilon = required(node, "gain"), node.attributes.get_float("epsilon")
            norm = add_operator(node, "LayerNorm", PADDED, x=x, gain=gain, epsilon=epsilon)
            replace(node.outputs[0], norm.outputs[0])
    remove_unused(model)
    absorb_biases(model, "LayerNorm")


def restore_head_norms(model: ir.Model, probe: Probe) -> None:
    """A norm of each head that no QkvProjection took goes back to standard nodes."""
    for node in nodes_of(model.graph, "RmsNorm", domain=PADDED):
        x, gain = required(node, "x"), required(node, "gain")
        if not (probe.is_per_token(x) or probe.is_per_row(x)):
            epsilon = node.attributes["epsilon"].as_float()
            replace(node.outputs[0], building.rms_norm(building.Before(node), x, gain, epsilon))
    remove_unused(model)


def _fits(probe: Probe, x: ir.Value, weight: ir.Value) -> bool:
    return is_weight(weight, rank=1) and dims(weight) == dims(x)[-1:] and probe.is_hidden_state(x)


def _is_mean(value: ir.Value, of: ir.Value) -> bool:
    node = made_by(value, "ReduceMean")
    if not node or operand(node) is not of or dims(value) != (*dims(of)[:-1], 1):
        return False
    return integers(node.inputs[-1]) in ([-1], [len(dims(of)) - 1])


def _spelled_out(model: ir.Model, probe: Probe) -> None:
    def normalized(op: Matcher, x: Pattern, epsilon: Pattern) -> Pattern:
        square = OrValue([op.Pow(x, 2.0), op.Mul(x, x)])
        mean = op.ReduceMean(square, _allow_other_inputs=True, _outputs=["mean"])
        variance = op.Add(mean, epsilon)
        root = op.Sqrt(variance)
        inverse = OrValue([op.Reciprocal(root), op.Div(1.0, root), op.Pow(variance, -0.5)])
        return OrValue([op.Mul(x, inverse), op.Div(x, root)])

    def gain_first(op: Matcher, x: Pattern, gain: Pattern, epsilon: Pattern) -> Pattern:
        return op.Mul(gain, normalized(op, x, epsilon))

    def gain_last(op: Matcher, x: Pattern, gain: Pattern, epsilon: Pattern) -> Pattern:
        return op.Mul(normalized(op, x, epsilon), gain)

    def recognised(
        op: Builder, x: ir.Value, gain: ir.Value, epsilon: ir.Value, mean: ir.Value
    ) -> ir.Value | None:
        over_last_axis = dims(mean) == (*dims(x)[:-1], 1)
        if scalar(epsilon) is None or not over_last_axis or not _fits(probe, x, gain):
            return None
        gain = add_vector(model.graph, "gain", gain)
        return op.RmsNorm(x, gain, epsilon=scalar(epsilon), _domain=PADDED)

    rewrite(model, (gain_first, recognised), (gain_last, recognised))
