"""Following each element of a tensor through the nodes that only move it."""

import math

import numpy as np
import onnx_ir as ir

from ..constants import Array, dims, integers
from ..rewriting import operand

RESHAPES = ("Reshape", "Unsqueeze", "Squeeze", "Flatten")
MOVES = (*RESHAPES, "Transpose", "Expand", "Slice", "Split", "Gather")

# Exporters write "to the end" as the greatest integer.
OPEN_END = 2**31 - 1


def numbered(value: ir.Value) -> Array:
    """An array of the shape of `value`, in which each element is its own index."""
    return np.arange(math.prod(dims(value))).reshape(dims(value))


def moved(result: ir.Value, places: Array) -> Array | None:
    """What `result` is if its node's first input is `places`. None unless that node is a move."""
    node = result.producer()
    if not node or node.domain or node.op_type not in MOVES:
        return None
    axis = node.attributes.get_int("axis", 0)
    if node.op_type in RESHAPES:
        return places.reshape(dims(result))
    if node.op_type == "Transpose":
        return places.transpose(node.attributes.get_ints("perm"))
    if node.op_type == "Expand":
        return np.broadcast_to(places, dims(result))
    if not all(x is None or x.is_initializer() for x in node.inputs[1:]):
        return None
    if node.op_type == "Gather":
        return places.take(integers(operand(node, 1)) or [], axis).reshape(dims(result))
    if node.op_type == "Split":
        start = sum(dims(part)[axis] for part in node.outputs[: result.index()])
        return places.take(range(start, start + dims(result)[axis]), axis)
    starts, ends, axes, steps = (integers(x) or [] for x in (*node.inputs, None, None)[1:5])
    window = [slice(None)] * places.ndim
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = axes[index] if axes else index
        if dims(result)[axis] == places.shape[axis] and end < OPEN_END:
            return None  # It cuts nothing off the sample, but would off a longer row.
        window[axis] = slice(start, end, steps[index] if steps else 1)
    return places[tuple(window)]
