"""The frequencies behind a stored table of cosines and sines, which has a row for each position."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..constants import Array, add_constant, is_weight, reader
from ..rewriting import NotFusable

_POSITIONS_AT_ONCE = 4096


class Frequencies(NamedTuple):
    constant: ir.Value
    stretch: float
    head_dim: int


def frequencies_of(cos: ir.Value, sin: ir.Value) -> Frequencies:
    """All layers that read one table get one constant, so that they go on sharing it."""
    known: dict[ir.Value, Frequencies] = cos.meta.setdefault("frequencies", {})
    if sin not in known:
        if not (cos.graph and is_weight(cos, rank=2) and is_weight(sin, rank=2)):
            raise NotFusable("it chooses its rotary table at run time", cos)
        tables = reader(cos)(), reader(sin)()
        fitted, stretch = _fit(*tables), float(tables[0][0, 0])
        if not _explains(fitted, stretch, *tables):
            raise NotFusable("its rotary table is not the cosine of position x frequency", cos)
        constant = add_constant(cos.graph, "frequencies", fitted.astype(np.float32))
        known[sin] = Frequencies(constant, stretch, 2 * len(fitted))
    return known[sin]


def _fit(cos: Array, sin: Array) -> Array:
    """Each position twice as far out as the last halves the error, and loses no whole turn."""
    frequencies = np.zeros(cos.shape[1])
    last = len(cos) - 1
    for position in (last >> shift for shift in reversed(range(last.bit_length()))):
        turn = cos[position].astype(float) + 1j * sin[position].astype(float)
        frequencies += np.angle(turn * np.exp(-1j * position * frequencies)) / position
    return frequencies


def _explains(frequencies: Array, stretch: float, cos: Array, sin: Array) -> bool:
    rounding = 1e-5 + 2 * ir.DataType.from_numpy(cos.dtype).eps
    for start in range(0, len(cos), _POSITIONS_AT_ONCE):
        rows = slice(start, start + _POSITIONS_AT_ONCE)
        angles = np.arange(len(cos))[rows, None] * frequencies
        turns = cos[rows].astype(float) + 1j * sin[rows].astype(float)
        # A float32 angle is off by up to 2^-24 of itself, here and where it was fitted.
        if not np.all(abs(turns / stretch - np.exp(1j * angles)) <= rounding + 2**-22 * angles):
            return False
    return True
