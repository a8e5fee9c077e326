"""Recognising the rotary table by how it turns each position."""

import numpy as np

from ..constants import Array
from ..inputs import Feeds, Text
from ..probing import Probe, compile_part
from ..rewriting import NotFusable, ancestors, made_by, operand
from .rotary import Tables

_POSITIONS_AT_ONCE = 4096  # Checking takes several times the memory of the table.


def find_frequencies(probe: Probe, given: Tables) -> tuple[Array, float]:
    """The frequencies by which the tables turn a head, and the factor by which they stretch it.

    Both must hold at every length that the model takes.
    """
    inputs = probe.inputs
    cos, sin, rows, size, axes = given
    tables = [cos, sin, *filter(None, [rows])]
    sines = [node for value in ancestors([sin]) if (node := made_by(value, "Sin"))]
    if len(sines) != 1 or any(map(probe.is_hidden_state, tables)) or not isinstance(inputs, Text):
        raise NotFusable("its rotary table is not computed from positions", sin)

    def by_token(table: Array, shape: tuple[int, ...]) -> Array:
        """As [batch, length, 1 or 2, frequencies]: a spelled-out table holds each half's."""
        is_standard = table.shape[-1] == size // 2 and axes[3] == 3 and table.ndim < 4
        table = table[..., None, :, :] if is_standard else table
        try:
            table = table.reshape((1, 1, 1, *table.shape)[-4:]).transpose(axes)
            table = np.broadcast_to(table, (shape[0], 1, shape[1], table.shape[-1]))
            return table.reshape(*shape, -1, size // 2)
        except ValueError:
            raise NotFusable("its rotary table is not the same for every head", sin) from None

    # The angles at position 1 are the frequencies, to the bit.
    feeds = inputs.feeds("11")
    if inputs.positions:
        feeds[inputs.positions][:] = 0, 1
    (angles,) = compile_part(probe.graph, [operand(sines[0])])(feeds)
    frequencies: Array = np.pad(angles[angles != 0], (0, size))[: size // 2]

    run = compile_part(probe.graph, tables)
    factor = 0.0
    for feeds in probe.batches(probe.max_length):
        real, imaginary, *index = run(feeds)
        shape = feeds[inputs.ids].shape
        turns = [by_token(table[tuple(index)], shape) for table in (real, imaginary)]
        factor = factor or float(np.hypot(*(table.flat[0] for table in turns))) or 1.0
        factor = 1.0 if abs(factor - 1) < 1e-6 else factor
        positions, computed = _positions(inputs, feeds), probe.computed(feeds)
        if not _turns_by(frequencies, turns, factor, positions, computed):
            raise NotFusable(
                f"on {shape[1]} tokens, its rotary table is not the cosine and sine of "
                "position x frequency",
                sin,
            )
    return frequencies, factor


def _positions(inputs: Text, feeds: Feeds) -> Array:
    if inputs.positions:
        return feeds[inputs.positions]
    shape = feeds[inputs.ids].shape
    return np.broadcast_to(np.arange(shape[1]), shape)


def _turns_by(
    frequencies: Array, turns: list[Array], factor: float, positions: Array, computed: Array
) -> bool:
    """Attention sees only differences of position, so a row may count from anywhere."""
    for real, imaginary, row_positions, mask in zip(*turns, positions, computed, strict=True):
        columns = np.flatnonzero(mask)
        for start in range(0, len(columns), _POSITIONS_AT_ONCE):
            some = np.append(columns[0], columns[start : start + _POSITIONS_AT_ONCE])
            actual = (real[some] + 1j * imaginary[some]) / factor
            steps = row_positions[some].astype(np.float32)
            angles = (steps - steps[0])[:, None, None] * frequencies
            error = np.abs(actual * actual[0, 0].conj() - (np.cos(angles) + 1j * np.sin(angles)))
            # A float32 angle is off by up to 2^-24 of itself, in their table and in ours.
            if not np.all(error <= 1e-5 + 2.0**-22 * np.abs(angles)):
                return False
    return True
