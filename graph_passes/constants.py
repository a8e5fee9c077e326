"""Reading and making constants. Matrices stay lazy, so that no more than one is ever in memory."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from .quantized import Quantized, QuantizedTensor, stacked
from .rewriting import made_by, operand

Array = NDArray[Any]


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The float initializer that `value` is, but for widening and transposing it."""
    while node := made_by(value, "Cast") or made_by(value, "Transpose"):
        if value.dtype not in (None, ir.DataType.FLOAT):
            return None
        value = operand(node)
    tensor = value.const_value
    return tensor if tensor is not None and tensor.dtype.is_floating_point() else None


def is_transposed(matrix: ir.Value) -> bool:
    """Whether a weight is the transpose of its initializer."""
    node = matrix.producer()
    if not node:
        return False
    swaps = node.op_type == "Transpose" and node.attributes.get_ints("perm", [1, 0])[0] == 1
    return is_transposed(operand(node)) != swaps


def quantized(matrix: ir.Value, transpose: bool = False) -> Quantized | None:
    """The codes of a weight or of its transpose, if it was stored with scales for those rows."""
    tensor = stored(matrix)
    if not isinstance(tensor, QuantizedTensor):
        return None
    return tensor.matrix if is_transposed(matrix) == transpose else tensor.matrix.transposed()


def is_weight(value: ir.Value, rank: int) -> bool:
    tensor = stored(value)
    return tensor is not None and len(tensor.shape) == rank


def reader(value: ir.Value) -> Callable[[], Array]:
    """A function that gives the weight `value` in its stored type, whatever the graph becomes."""
    if node := value.producer():
        source = reader(operand(node))
        if node.op_type == "Cast":
            return source
        permutation = node.attributes.get_ints("perm")
        return lambda: source().transpose(permutation)
    tensor = value.const_value
    assert tensor is not None
    # An external tensor stays mapped once it is read. A copy's mapping goes with its array.
    is_external = isinstance(tensor, ir.ExternalTensor)
    return lambda: (copy.copy(tensor) if is_external else tensor).numpy()


def scalar(value: ir.Value) -> float | None:
    tensor = value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def integers(value: ir.Value | None) -> list[int] | None:
    """Constant axes, bounds or sizes."""
    tensor = value.const_value if value else None
    return None if tensor is None else [int(number) for number in tensor.numpy().ravel()]


def add_constant(graph: ir.Graph, name: str, content: Array | ir.TensorProtocol) -> ir.Value:
    tensor = ir.tensor(content)
    number = len(graph.initializers)
    while f"{name}_{number}" in graph.initializers:
        number += 1
    value = ir.val(f"{name}_{number}", tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    graph.register_initializer(value)
    return value


def add_lazy(
    graph: ir.Graph,
    name: str,
    shape: Sequence[int],
    compute: Callable[[], Array],
    dtype: ir.DataType = ir.DataType.FLOAT,
) -> ir.Value:
    tensor = ir.LazyTensor(
        lambda: ir.Tensor(compute().astype(dtype.numpy(), copy=False)), dtype, ir.Shape(shape)
    )
    return add_constant(graph, name, tensor)


def add_vector(graph: ir.Graph, name: str, weight: ir.Value) -> ir.Value:
    """A gain or a bias, as a float32 initializer."""
    return add_constant(graph, name, reader(weight)().astype(np.float32))


def add_matrix(graph: ir.Graph, name: str, weight: ir.Value, transpose: bool) -> ir.Value:
    if codes := quantized(weight, transpose):
        return add_constant(graph, name, QuantizedTensor(codes))
    read, shape = reader(weight), dims(weight)[:: -1 if transpose else 1]
    return add_lazy(graph, name, shape, (lambda: read().T) if transpose else read)


def add_rows(graph: ir.Graph, name: str, *parts: tuple[ir.Value, Array | slice]) -> ir.Value:
    """Chosen rows of several matrices or vectors, one after the other."""
    coded = [(x, rows) for weight, rows in parts if (x := quantized(weight)) and x.is_by_row]
    if len(coded) == len(parts):
        return add_constant(graph, name, QuantizedTensor(stacked(coded)))
    readers = [(reader(weight), rows) for weight, rows in parts]
    count = sum(len(np.arange(dims(weight)[0])[rows]) for weight, rows in parts)
    shape = count, *dims(parts[0][0])[1:]
    return add_lazy(
        graph, name, shape, lambda: np.concatenate([read()[rows] for read, rows in readers])
    )


def dims(value: ir.Value) -> tuple[int, ...]:
    """The shape of `value`, for the sample batch of `trace_shapes`."""
    assert value.shape is not None
    return value.shape.numpy()
