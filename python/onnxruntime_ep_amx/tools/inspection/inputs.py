"""Made-up inputs for a model of which we know only the signature."""

from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError

# Few enough for any vocabulary. Rows start on different ids, so that they share no prefix.
_IDS = 100
_MOST_ELEMENTS = 2**27


def make_inputs(graph: ir.Graph, batch: int, tokens: int) -> dict[str, NDArray[Any]]:
    required = (value for value in graph.inputs if not value.is_initializer())
    return {str(value.name): _make_input(value, batch, tokens) for value in required}


def _make_input(value: ir.Value, batch: int, tokens: int) -> NDArray[Any]:
    name = str(value.name).lower()
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        raise AmxError(f"Cannot make up the input {value.name}: it is no tensor of a known rank")
    length = 0 if name.startswith("past") else tokens  # An empty cache of keys and values.
    shape = [
        size if isinstance(size, int) and size >= 0 else length if axis else batch
        for axis, size in enumerate(value.shape)
    ]
    if length == 0 and len(shape) == 4:
        shape[3] = shape[3] or _head_dim(value)
    if prod(shape) > _MOST_ELEMENTS:
        raise AmxError(f"{value.name} would be too large, {shape}; try other --batch or --tokens")
    dtype = value.type.dtype
    if name == "logits_mask" and shape:  # As for a prompt, which wants its last token's alone.
        array = np.indices(shape)[-1] == shape[-1] - 1
    elif "mask" in name:
        array = np.ones(shape)
    elif dtype.is_floating_point():
        array = np.random.default_rng(0).standard_normal(shape)
    elif "position" in name and shape:
        array = np.indices(shape)[-1]
    elif "input_ids" in name:
        array = np.indices(shape).sum(axis=0) % _IDS
    else:
        array = np.zeros(shape)
    return np.asarray(array, dtype.numpy())


def _head_dim(past: ir.Value) -> int:
    """The genai builder leaves it open, but its rotary table has a column for two channels."""
    table = past.graph.initializers.get("cos_cache") if past.graph else None
    return 2 * table.shape.numpy()[1] if table and table.shape else 0
