"""Recognising the rotary table by how it turns each position."""

import numpy as np
import onnx_ir as ir

from .constants import Array
from .inputs import Feeds
from .probing import Probe, compile_part
from .rewriting import NotFusable, ancestors, made_by, operand


def find_frequencies(
    probe: Probe, cos: ir.Value, sin: ir.Value, rows: ir.Value | None, size: int
) -> Array:
    """The frequencies by which the tables turn a head, at every length that the model takes."""
    tables = [cos, sin, *filter(None, [rows])]
    sines = [node for value in ancestors([sin]) if (node := made_by(value, "Sin", ""))]
    if len(sines) != 1 or not all(map(probe.is_weight_free, tables)):
        raise NotFusable("its rotary table is not computed from positions", sin)

    def by_token(table: Array, shape: tuple[int, ...]) -> Array:
        """As [batch, length, 1 or 2, frequencies]: a spelled-out table holds each half's."""
        if table.shape[-1] == size // 2:
            table = table[..., None, :, :]
        try:
            table = np.broadcast_to(table, (shape[0], 1, shape[1], table.shape[-1]))
            return table.reshape(*shape, -1, size // 2)
        except ValueError:
            raise NotFusable("its rotary table is not the same for every head", sin) from None

    # The angles at position 1 are the frequencies, to the bit.
    inputs = probe.inputs
    feeds = inputs.feeds("11")
    if inputs.positions:
        feeds[inputs.positions][:] = 0, 1
    (angles,) = compile_part(probe.graph, [operand(sines[0])])(feeds)
    frequencies: Array = np.resize(angles.reshape(-1, angles.shape[-1])[:2][-1], size // 2)

    run = compile_part(probe.graph, tables)
    for feeds in inputs.probe_batches(probe.max_length):
        real, imaginary, *index = run(feeds)
        turns = by_token((real + 1j * imaginary)[tuple(index)], feeds[inputs.ids].shape)
        if not _turns_by(frequencies, turns, _positions(probe, feeds), feeds[inputs.mask] != 0):
            raise NotFusable(
                f"on {turns.shape[1]} tokens, its rotary table is not the cosine and sine of "
                "position x frequency: scaled and length-dependent RoPE are not implemented",
                sin,
            )
    return frequencies


def _positions(probe: Probe, feeds: Feeds) -> Array:
    if probe.inputs.positions:
        return feeds[probe.inputs.positions]
    shape = feeds[probe.inputs.ids].shape
    return np.broadcast_to(np.arange(shape[1]), shape)


def _turns_by(frequencies: Array, turns: Array, positions: Array, attended: Array) -> bool:
    """Attention sees only differences of position, so a row may count from anywhere."""
    for row_turns, row_positions, mask in zip(turns, positions, attended, strict=True):
        actual, steps = row_turns[mask], row_positions[mask].astype(np.float32)
        angles = (steps - steps[0])[:, None, None] * frequencies
        error = np.abs(actual * actual[0, 0].conj() - (np.cos(angles) + 1j * np.sin(angles)))
        # A float32 angle is off by up to 2^-24 of itself, in their table and in ours.
        if not np.all(error <= 1e-5 + 2.0**-22 * np.abs(angles)):
            return False
    return True
