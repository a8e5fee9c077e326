"""How a GEMM's outputs are split into heads, and how attention's heads are merged again.

Every element is followed to its place, so any layout will do: separate or joined matrices, and
key and value heads that are repeated for their group or not.
"""

import dataclasses
import itertools

import numpy as np
import onnx_ir as ir

from ..constants import Array, dims
from ..operators import required
from ..probing import Probe
from ..rewriting import PADDED, NotFusable, made_by, operand, sole_user
from .movement import MOVES, moved, numbered
from .rotary import Tables, match_rotation


@dataclasses.dataclass
class Heads:
    """The queries, keys or values of one attention."""

    linear: ir.Node  # The GEMM, or a LayerNorm of all its outputs.
    channels: Array  # [heads, head_dim]: which output of `linear` each one is.
    norm: ir.Node | None
    rotation: Tables | None
    factor: float

    def is_plain(self, shape: tuple[int, ...]) -> bool:
        """Whether these are all the outputs of `linear`, in order, and only split to `shape`."""
        in_order = np.array_equal(self.channels.ravel(), range(dims(self.linear.outputs[0])[-1]))
        return in_order and self.channels.shape == shape and not (self.norm or self.rotation)

    def is_like(self, other: "Heads") -> bool:
        """Whether the two differ in no more than their factor."""
        steps = (self.linear, self.norm, self.rotation) == (
            other.linear,
            other.norm,
            other.rotation,
        )
        return steps and np.array_equal(self.channels, other.channels)


def trace_heads(probe: Probe, value: ir.Value, transposed: bool = False) -> Heads:
    """`value` is [batch, heads, length, head_dim], perhaps with its first two axes as one."""
    steps: list[ir.Value] = []
    norm, rotation, factor = None, None, 1.0
    source = value
    while not (linear := _projection(source)):
        steps.insert(0, source)
        node = source.producer()
        inner, scale = probe.unscaled(source)
        if inner is not source and not norm:
            steps.pop(0)
            source, factor = inner, factor * scale
        elif not (norm or rotation) and (rotation := match_rotation(probe, source)):
            source = rotation.x
        elif not norm and (norm := made_by(source, "RmsNorm", PADDED)):
            source = required(norm, "x")
        elif node and not node.domain and node.op_type in MOVES:
            source = operand(node)
        else:
            kind = node.op_type if node else "input"
            raise NotFusable(f"Q, K or V passes through a {kind} after its GEMM", source)

    disorder = NotFusable("its heads are not split in order", value)
    places, whole_heads, tables = numbered(source), [], None
    for step in steps:
        if (taken := moved(step, places)) is not None:
            places = taken
        elif made_by(step, "RmsNorm", PADDED):
            whole_heads.append(places)
        elif rotation and (made_by(step, "Add") or made_by(step, "RotaryEmbedding")):
            # The standard operator has one layout. Spelled out, a rotation can have any.
            orders = itertools.permutations(range(4)) if made_by(step, "Add") else [(0, 1, 2, 3)]
            for axes in orders:
                by_head = places.transpose(axes)
                if axes[3] == rotation.axis and _channels(probe, source, by_head) is not None:
                    tables = rotation.tables.transposed(axes)
                    whole_heads.append(by_head)
                    break
            else:
                raise disorder
        else:
            raise disorder
    channels = _channels(probe, source, places.swapaxes(-1, -2) if transposed else places)
    if channels is None:
        raise disorder
    # The norm and the rotation must have worked on the very vectors that are now heads.
    for earlier in whole_heads:
        vectors = earlier.reshape(-1, earlier.shape[-1])
        of_first_token = {tuple(row) for row in vectors[vectors[:, 0] < dims(source)[-1]]}
        if not of_first_token.issuperset(map(tuple, channels)):
            raise NotFusable("Q or K is not normalised and rotated by head", value)
    return Heads(linear, channels, norm, tables, factor)


def _projection(value: ir.Value) -> ir.Node | None:
    norm = made_by(value, "LayerNorm", PADDED)
    linear = made_by(required(norm, "x") if norm else value, "Linear", PADDED)
    return linear and (norm or linear)


def _channels(probe: Probe, source: ir.Value, places: Array) -> Array | None:
    """The channels of each head, if every token has its own at its own place."""
    batch, length = probe.batch, probe.length
    if not probe.is_per_token(source) or places.ndim not in (3, 4) or places.shape[-2] != length:
        return None
    if places.shape[0] % batch or (places.ndim == 4 and len(places) != batch):
        return None
    places = places.reshape(batch, -1, length, places.shape[-1])
    channels: Array = places[0, :, 0] % dims(source)[-1]
    starts = numbered(source)[:, None, :, :1]
    return channels if np.array_equal(places, starts + channels[:, None]) else None


def merged_heads(probe: Probe, heads: ir.Value) -> ir.Value:
    """The value that holds `heads` as [batch, length, heads * head_dim]."""
    value, places = heads, numbered(heads)
    split = places.reshape(probe.batch, -1, probe.length, places.shape[-1])
    expected = split.swapaxes(1, 2).reshape(probe.batch, probe.length, -1)
    while not np.array_equal(places, expected):
        user = sole_user(value)
        taken = moved(user.outputs[0], places) if user and operand(user) is value else None
        if not user or taken is None:
            raise NotFusable("its heads are not merged in order, straight after attention", value)
        value, places = user.outputs[0], taken
    return value
