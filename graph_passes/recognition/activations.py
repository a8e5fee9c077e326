"""What follows a GEMM element by element is its activation, if it computes one that we have."""

import functools
import math

import numpy as np
import onnx_ir as ir

from ..constants import Array, scalar
from ..operators import update
from ..probing import compile_part
from ..rewriting import (
    ELEMENTWISE,
    PADDED,
    either_order,
    made_by,
    nodes_of,
    remove_unused,
    replace,
    sole_user,
)
from .scaling import scale_inputs, scale_outputs

# Dense where the functions bend, and far enough out to show any clipping.
POINTS = np.concatenate([np.linspace(-8, 8, 257), np.logspace(1, 12, 23), -np.logspace(1, 12, 23)])
# Constants that were rounded to 16 bits explain this much. The two GELUs are 4.7e-4 apart.
TOLERANCE = 2e-4
# CLIP's quick GELU is silu(c * x) / c, and the GEMMs on either side of it take the two factors.
QUICK_GELU = 1.702


def recognise_activations(model: ir.Model) -> None:
    for linear in nodes_of(model.graph, "Linear", domain=PADDED):
        (x,) = linear.outputs
        whole = _function_of(x)
        if whole is None or whole.shape != x.shape:
            continue
        for result in (whole, *_before_factor(whole, x)):
            name = _name_of(model.graph, result, x)
            if name == "quick_gelu":
                name = "silu" if _absorb_factors(linear, result) else None
            if name:
                update(linear, activation=name)
                replace(result, x)
                break
    remove_unused(model)


def _absorb_factors(up: ir.Node, result: ir.Value) -> bool:
    down = sole_user(result)
    if not down or (down.domain, down.op_type) != (PADDED, "Linear"):
        return False
    scale_outputs(up, QUICK_GELU)
    scale_inputs(down, 1 / QUICK_GELU)
    return True


def _before_factor(value: ir.Value, x: ir.Value) -> list[ir.Value]:
    """A soft cap is tanh times a number, which stays outside the GEMM."""
    product = made_by(value, "Mul")
    pairs = either_order(product) if product else ()
    return [inner for inner, factor in pairs if scalar(factor) is not None and inner is not x]


def _name_of(graph: ir.Graph, result: ir.Value, x: ir.Value) -> str | None:
    (actual,) = compile_part(graph, [result], given=[x])({x: POINTS.astype(np.float32)})
    for name, expected in _activations().items():
        if np.allclose(actual.ravel(), expected, rtol=1e-6, atol=TOLERANCE):
            return name
    return None


def _function_of(x: ir.Value) -> ir.Value | None:
    """The one value through which `x` is read, if it is an elementwise function of `x` alone."""
    values, inside, pending = {x}, set(), list(x.consumers())
    while pending:
        node = pending.pop()
        closed = all(v is None or v in values or scalar(v) is not None for v in node.inputs)
        if node not in inside and not node.domain and node.op_type in ELEMENTWISE and closed:
            inside.add(node)
            values.add(node.outputs[0])
            pending += node.outputs[0].consumers()
    exits = [v for v in values if v.is_graph_output() or not inside.issuperset(v.consumers())]
    return exits[0] if len(exits) == 1 and exits[0] is not x else None


@functools.cache
def _activations() -> dict[str, Array]:
    x = POINTS
    return {
        "relu": np.maximum(x, 0),
        "gelu": x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
        "gelu_tanh": x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "silu": x / 2 * (1 + np.tanh(x / 2)),
        "quick_gelu": x / 2 * (1 + np.tanh(QUICK_GELU * x / 2)),
        "tanh": np.tanh(x),
    }
