"""Several GEMMs on one value become one."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from .constants import Array, add_constant, add_rows, dims
from .operators import optional


def joined(name: str, chosen: Sequence[tuple[ir.Node, Array | None]]) -> ir.Value | None:
    """The `weights` or the `bias` for chosen outputs of each Linear, or with None for all."""
    if not any(optional(linear, name) for linear, _ in chosen):
        return None
    graph = chosen[0][0].graph
    assert graph is not None
    parts: list[tuple[ir.Value, Array | slice]] = []
    for linear, rows in chosen:
        width = dims(linear.outputs[0])[-1]
        part = optional(linear, name) or add_constant(graph, name, np.zeros(width, np.float32))
        if rows is None or np.array_equal(rows.ravel(), np.arange(width)):
            parts.append((part, slice(None)))
        else:
            parts.append((part, rows.ravel()))
    return add_rows(graph, name, *parts)
