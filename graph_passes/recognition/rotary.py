"""The rotary embedding of Q or K, spelled out or as the standard operator."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..constants import dims
from ..probing import Probe
from ..rewriting import NotFusable, either_order, made_by, operand
from .movement import moved, numbered

UNPAIRED = "its rotary embedding does not pair the two halves of a head"


class Tables(NamedTuple):
    cos: ir.Value
    sin: ir.Value
    rows: ir.Value | None
    head_dim: int
    # The transposition that makes them broadcast to [batch, heads, length, head_dim].
    axes: tuple[int, ...] = (0, 1, 2, 3)

    def transposed(self, axes: tuple[int, ...]) -> "Tables":
        """ONNX Runtime's optimizer gives Q and K tables that differ only in a Transpose."""
        cos, sin = made_by(self.cos, "Transpose"), made_by(self.sin, "Transpose")
        if cos and sin and len(dims(self.cos)) == 4:
            one, other = (node.attributes.get_ints("perm") for node in (cos, sin))
            if one and one == other:
                earlier = self._replace(cos=operand(cos), sin=operand(sin))
                return earlier.transposed(tuple(one[axis] for axis in axes))
        return self._replace(axes=axes)


class Rotation(NamedTuple):
    x: ir.Value
    axis: int  # Along which the halves of a head are paired.
    tables: Tables


def match_rotation(probe: Probe, result: ir.Value) -> Rotation | None:
    if node := made_by(result, "RotaryEmbedding"):
        size = dims(result)[-1]
        partial = node.attributes.get_int("rotary_embedding_dim", 0) not in (0, size)
        if partial or node.attributes.get_int("interleaved") or len(dims(result)) != 4:
            raise NotFusable(UNPAIRED, result)
        rows = (*node.inputs, None)[3]
        return Rotation(operand(node), 3, Tables(operand(node, 1), operand(node, 2), rows, size))

    # x * cos + concat(-high half, low half) * sin
    add = made_by(result, "Add")
    for one, other in either_order(add) if add else ():
        straight, crossed = _times_table(probe, one), _times_table(probe, other)
        if straight and crossed and (concat := made_by(crossed[0], "Concat")):
            (x, cos), sin = straight, crossed[1]
            axis = concat.attributes["axis"].as_int() % 4
            if not dims(x) == dims(result) == dims(crossed[0]) or not _swaps_halves(
                concat, x, axis
            ):
                raise NotFusable(UNPAIRED, result)
            return Rotation(x, axis, Tables(cos, sin, None, dims(x)[axis]))
    return None


def _times_table(probe: Probe, value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    node = made_by(value, "Mul")
    pairs = either_order(node) if node else ()
    return next(((x, table) for x, table in pairs if not probe.is_hidden_state(table)), None)


def _swaps_halves(concat: ir.Node, x: ir.Value, axis: int) -> bool:
    negated = made_by(operand(concat), "Neg")
    if not negated or len(concat.inputs) != 2 or len(dims(x)) != 4:
        return False
    places = numbered(x)
    halves = operand(concat, 1), operand(negated)
    return all(
        (cut := half.producer()) is not None
        and operand(cut) is x
        and (taken := moved(half, places)) is not None
        and np.array_equal(taken, expected)
        for half, expected in zip(halves, np.array_split(places, 2, axis), strict=True)
    )
