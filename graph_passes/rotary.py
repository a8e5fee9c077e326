"""The rotary embedding becomes Rotate(x, frequencies), which `qkv_projection` then absorbs."""

import functools

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import Var

from .constants import Array, add_constant, dims
from .inputs import Feeds
from .probing import Probe, compile_part
from .rewriting import (
    DOMAIN,
    Builder,
    Matcher,
    NotFusable,
    Pattern,
    ancestors,
    attributes_of,
    made_by,
    operand,
    rewrite,
)


def fuse_rotary(model: ir.Model, probe: Probe) -> None:
    @functools.cache
    def frequencies(cos: ir.Value, sin: ir.Value, rows: ir.Value | None, size: int) -> ir.Value:
        found = _recognise_tables(probe, cos, sin, rows, size)
        return add_constant(model.graph, "frequencies", found)

    def rotate_half(op: Matcher, x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
        low = op.Slice(x, _allow_other_inputs=True, _outputs=["low"])
        high = op.Slice(x, _allow_other_inputs=True, _outputs=["high"])
        turned = op.Concat(op.Neg(high), low, _outputs=["turned"])
        return op.Add(op.Mul(x, cos), op.Mul(turned, sin))

    def from_parts(
        op: Builder,
        x: ir.Value,
        cos: ir.Value,
        sin: ir.Value,
        low: ir.Value,
        high: ir.Value,
        turned: ir.Value,
    ) -> ir.Value:
        size = dims(x)[-1]
        halves = _channels(probe, low), _channels(probe, high)
        expected = range(size // 2), range(size // 2, size)
        if halves != expected or dims(turned) != dims(x) or dims(cos)[-1:] != (size,):
            raise NotFusable("its rotary embedding does not pair the two halves of a head", turned)
        return op.Rotate(x, frequencies(cos, sin, None, size), _domain=DOMAIN)

    def standard(op: Matcher, x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
        rows = Var("rows", can_match_none=True)
        return op.RotaryEmbedding(x, cos, sin, rows, _outputs=["result"])

    def from_standard(
        op: Builder,
        x: ir.Value,
        cos: ir.Value,
        sin: ir.Value,
        rows: ir.Value | None,
        result: ir.Value,
    ) -> ir.Value:
        attributes, size = attributes_of(result), dims(x)[-1]
        partial = attributes.get_int("rotary_embedding_dim", 0) not in (0, size)
        if partial or attributes.get_int("interleaved", 0) or len(dims(x)) != 4:
            raise NotFusable("its rotary embedding does not pair the two halves of a head", result)
        return op.Rotate(x, frequencies(cos, sin, rows, size), _domain=DOMAIN)

    rewrite(model, (rotate_half, from_parts), (standard, from_standard))


def _channels(probe: Probe, part: ir.Value) -> range | None:
    """The range that a Slice takes from the last of four axes."""
    node = part.producer()
    assert node is not None
    bounds: list[float | None] = [None, None, 0, 1]
    for index, bound in enumerate(node.inputs[1:]):
        if bound:
            bounds[index] = probe.constant(bound)
    start, end, axis, step = bounds
    if start is None or end is None or axis not in (-1, 3) or step != 1 or len(dims(part)) != 4:
        return None
    return range(dims(operand(node))[-1])[int(start) : int(end)]


def _recognise_tables(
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
