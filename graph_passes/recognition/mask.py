"""Recognising the attention mask by what it lets each token see, and by what it adds."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..constants import Array, dims
from ..inputs import Feeds, Text
from ..probing import Probe, compile_part
from ..rewriting import NotFusable, ancestors
from .scores import HIDDEN, Condition, Grid

# A mask grows with the square of the length. This is just past the commonest sliding window.
LONGEST_PROBE = 4100
# For grids that have a square for each head.
LONGEST_PROBE_BY_HEAD = 1100


@dataclasses.dataclass(frozen=True, eq=False)
class Mask:
    causal: bool
    window: int | None
    bias: Array | None  # [distances, heads or 1], as `by_distance` gives it.

    def near(self, length: int) -> Array:
        """[queries, keys]: what each token sees in a row without padding."""
        distances = np.arange(1 - length, length)
        near = (abs(distances) < (self.window or length)) & ((distances <= 0) | (not self.causal))
        return as_square(near, length)

    def added(self, length: int) -> Array | int:
        return 0 if self.bias is None else as_square(self.bias, length)


class Masking(NamedTuple):
    """All that an attention does to its scores with side values."""

    added: tuple[tuple[float, Grid], ...]
    conditions: tuple[Condition, ...]
    is_causal: bool = False

    @property
    def grids(self) -> list[Grid]:
        return [*(grid for _, grid in self.added), *(each.grid for each in self.conditions)]

    def total(self, arrays: Sequence[Array]) -> Array:
        """What is added to the scores, given the values of `grids`."""
        total: Array = np.zeros((1, 1, 1, 1), np.float32)
        with np.errstate(over="ignore"):
            for (factor, _), array in zip(self.added, arrays, strict=False):
                total = total + np.float32(factor) * array
        return total

    def fills(self, arrays: Sequence[Array], length: int) -> Array:
        """What replaces each score, or zero."""
        fills: Array = np.zeros((1, 1, 1, 1), np.float32)
        if self.is_causal:
            fills = np.where(np.tri(length, dtype=bool), fills, -np.inf)
        with np.errstate(over="ignore"):
            for (truth, _, fill), array in zip(
                self.conditions, arrays[len(self.added) :], strict=True
            ):
                fills = np.where((array == truth) | (fills < 0), fills, np.float32(fill))
        return fills


def find_mask(probe: Probe, masking: Masking) -> Mask:
    """Raise unless what a token sees, and with what bias, depends on distance and padding alone."""
    grids = masking.grids
    where = grids[0].value if grids else None
    mask = None
    for attended, arrays in evaluate(probe, grids):
        length = attended.shape[1]
        total = masking.total(arrays)
        seen = ~(total <= HIDDEN) & (masking.fills(arrays, length) == 0)
        seen = np.broadcast_to(seen, (*seen.shape[:2], length, length))
        mask = mask or _read_mask(seen, total)

        keys, queries = attended[:, None, None, :], attended[:, None, :, None]
        if (queries & seen & ~keys).any():
            raise NotFusable("its attention sees padding", where)
        if (queries & keys & (seen != mask.near(length))).any():
            raise NotFusable("its attention mask is not causal, full or a sliding window", where)
        if (queries & seen & (total != mask.added(length))).any():
            raise NotFusable("its attention adds a bias that is no function of distance", where)
    assert mask is not None
    return _for_longer_rows(probe, grids, mask)


def evaluate(
    probe: Probe, grids: Sequence[Grid], batches: Sequence[Feeds] = ()
) -> Iterator[tuple[Array, list[Array]]]:
    """For each batch, its attended tokens and the grids with four axes.

    The default is the probes, with the longest first.
    """
    run = compile_part(probe.graph, [grid.value for grid in grids]) if grids else lambda _: []
    for feeds in batches or reversed(probe.batches(_longest_probe(grids))):
        attended = probe.attended(feeds)
        batch, length = attended.shape
        arrays = []
        for grid, array in zip(grids, run(feeds), strict=True):
            rows, heads, *square = (1, 1, 1, 1, *array.shape)[-4:]
            if grid.flat and heads % batch == 0:
                rows, heads = batch, heads // batch
            if rows not in (1, batch) or not {*square} <= {1, length}:
                raise NotFusable(
                    f"its attention mask has shape {array.shape} for {batch} rows of {length} "
                    "tokens",
                    grid.value,
                )
            array = array.reshape(rows, heads, *square)
            arrays.append(array.swapaxes(2, 3) if grid.transposed else array)
        yield attended, arrays


def by_distance(grid: Array, length: int) -> Array:
    """[2 * length - 1, heads]: the grid's values as the key's column minus the query's grows."""
    square = np.broadcast_to(grid[0], (grid.shape[1], length, length))
    return np.concatenate([square[:, :0:-1, 0], square[:, 0]], axis=1).T


def as_square(values: Array, length: int) -> Array:
    """The inverse of `by_distance`, as a view, for a row that may be shorter."""
    middle = len(values) // 2
    near = values[middle + 1 - length : middle + length].T
    return sliding_window_view(near, length, axis=-1)[..., ::-1, :]


def _longest_probe(grids: Sequence[Grid]) -> int:
    by_head = any(dims(grid.value)[-3:-2] not in ((), (1,)) for grid in grids)
    return LONGEST_PROBE_BY_HEAD if by_head else LONGEST_PROBE


def _read_mask(seen: Array, total: Array) -> Mask:
    """From one row without padding."""
    length = seen.shape[-1]
    near = by_distance(seen, length)[:, 0]
    distances = np.arange(1 - length, length)[near]
    reach = int(abs(distances).max(initial=0)) + 1
    bias = np.where(near[:, None], by_distance(total, length), np.float32(0))
    causal = not (distances > 0).any()
    return Mask(causal, reach if reach < length else None, bias if bias.any() else None)


def _for_longer_rows(probe: Probe, grids: Sequence[Grid], mask: Mask) -> Mask:
    longest = _longest_probe(grids)
    if probe.max_length <= longest or not isinstance(probe.inputs, Text):
        return mask
    if mask.bias is not None and not mask.window:
        # Only ALiBi's is known further: each head's is a slope times the distance.
        distances = np.arange(1 - probe.max_length, probe.max_length, dtype=np.float32)
        alibi = abs(distances)[:, None] * mask.bias[longest]
        if not np.array_equal(alibi[abs(distances) < longest], mask.bias):
            reason = f"its attention bias is not known past {longest} tokens"
            raise NotFusable(reason, grids[0].value)
        mask = dataclasses.replace(mask, bias=alibi)
    # What changes past the longest probe needs a constant that says where.
    for value in ancestors(grid.value for grid in grids):
        tensor = value.const_value
        if tensor is None:
            continue
        sizes = [*tensor.shape.numpy()]
        if tensor.size == 1 and tensor.dtype.is_integer():
            sizes.append(abs(tensor.numpy().item()))
        for size in sizes:
            if longest - 1 <= size < probe.max_length and size != probe.inputs.pad_id:
                reason = f"its attention may have a sliding window of {size} tokens"
                raise NotFusable(reason, grids[0].value)
    return mask
