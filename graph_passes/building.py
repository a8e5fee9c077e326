"""Adding standard nodes, and the standard spelling of what opset 18 has no operator for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from .constants import add_constant


class Before:
    """Inserts standard nodes before a given one: `Before(node).Add(x, 1.0)`.

    A number, or a list of them, becomes a float32 or int64 constant.
    """

    def __init__(self, node: ir.Node) -> None:
        assert node.graph is not None
        self.node, self.graph = node, node.graph

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.several(1, op_type, *inputs, **attributes)[0]

    def several(
        self, outputs: int, op_type: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> Sequence[ir.Value]:
        values = [self.value(x) for x in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs)
        self.node.prepend(node)
        return node.outputs

    def like(self, other: ir.Node, op_type: str, *inputs: Any) -> ir.Value:
        """With the attributes of another node."""
        attributes: dict[str, Any] = {name: x.value for name, x in other.attributes.items()}
        return self.several(1, op_type, *inputs, **attributes)[0]

    def plus(self, x: ir.Value, term: ir.Value | None) -> ir.Value:
        return self.Add(x, term) if term else x

    def value(self, x: Any) -> ir.Value | None:
        if x is None or isinstance(x, ir.Value):
            return x
        array = np.array(x)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return add_constant(self.graph, "constant", array)


def rms_norm(op: Before, x: ir.Value, gain: ir.Value, epsilon: float) -> ir.Value:
    mean = op.ReduceMean(op.Mul(x, x), [-1])
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, epsilon))), gain)


def columns(op: Before, x: ir.Value) -> ir.Value:
    return op.Range(0, op.Gather(op.Shape(x), 1), 1)


def scaled_scores(op: Before, q: ir.Value, k: ir.Value, scale: float | None) -> ir.Value:
    """`q` and `k` are [batch, heads, length, head_dim]."""
    head_dim = op.Cast(op.Gather(op.Shape(q), 3), to=ir.DataType.FLOAT)
    factor = scale or op.Reciprocal(op.Sqrt(head_dim))
    return op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), factor)


def weighted_values(op: Before, scores: ir.Value, v: ir.Value) -> ir.Value:
    """With its heads merged."""
    heads = op.MatMul(op.Softmax(scores), v)
    return op.Reshape(op.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, -1])


def gelu(op: Before, x: ir.Value) -> ir.Value:
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Erf(op.Mul(x, math.sqrt(0.5))), 1.0))


def gelu_tanh(op: Before, x: ir.Value) -> ir.Value:
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))
