"""Recognising what a mask lets the queries of padding see, for graphs whose outputs show them."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..constants import Array, dims
from ..probing import Probe, compile_part
from ..rewriting import operand
from .mask import Mask, Masking, evaluate
from .scores import HIDDEN

LOWEST = np.finfo(np.float32).min
# In float32, a sum with a number below the first loses a score, and one above the second keeps it.
SWALLOWS_SCORES, KEEPS_SCORES = -1e9, -1e5
# A probe's padding reaches past a window of up to this size.
LONGEST_WINDOW = 512


class PaddingQueries(NamedTuple):
    """The attributes of Attention that say so. None stands for what it cannot compute."""

    padding_sees_keys: int | None
    keyless: str | None


def find_padding_queries(
    probe: Probe, masking: Masking, mask: Mask, lowest_gives: str = "mean"
) -> PaddingQueries:
    """`lowest_gives` is the result where the lowest float hides every key."""
    far = "1" + "0" * min(mask.window or 0, LONGEST_WINDOW) + "00"
    rows = ["000", far, far[::-1]]
    batches = [*probe.batches(), *(probe.inputs.feeds(row[: probe.max_length]) for row in rows)]
    sees, results = {0, 1}, {"zeros", "mean", "softmax"}
    for attended, arrays in evaluate(probe, masking.grids, batches):
        length = attended.shape[1]
        keys, padding = attended[:, None, None, :], ~attended[:, None, :, None]
        with np.errstate(over="ignore"):
            total, fills = masking.total(arrays), masking.fills(arrays, length)
            levels = total + fills
        seen = ~(levels <= HIDDEN)
        if (padding & seen).any():
            sees.discard(0)
        usual = (seen == keys & mask.near(length)) & (~seen | (total == mask.added(length)))
        if (padding & ~usual).any():
            sees.discard(1)

        levels, fills, bias, _ = np.broadcast_arrays(
            levels, fills, mask.added(length), keys & padding
        )
        keyless = (levels <= HIDDEN).all(axis=-1)
        if keyless.any():
            results &= {_result(levels[keyless], fills[keyless] < 0, bias[keyless], lowest_gives)}
    return PaddingQueries(max(sees, default=None), max(results, default=None))


def _result(levels: Array, filled: Array, bias: Array, lowest_gives: str) -> str | None:
    """That of queries, one in each row, whose scores are all lowered or `filled` by `levels`."""
    if (levels == -np.inf).all():  # Where the graph does not tidy the NaN away, zeros do no harm.
        return "zeros"
    if (levels <= LOWEST).all() and lowest_gives == "zeros":
        return "zeros"
    if (levels == levels[:, :1]).all() and (filled | (levels <= SWALLOWS_SCORES)).all():
        return "mean"
    if filled.any() or (levels < KEEPS_SCORES).any():
        return None
    return "softmax" if np.ptp(levels - bias, axis=1).max() <= 0.01 else None


def what_lowest_gives(attention: ir.Node) -> str:
    """For the standard operator, where that depends on ONNX Runtime's version."""
    assert attention.graph is not None
    if len(attention.inputs) < 4 or not (mask := attention.inputs[3]):
        return "zeros"
    operands = [operand(attention, index) for index in range(3)]
    feeds = {value: np.ones(dims(value), np.float32) for value in operands}
    feeds[mask] = np.full(dims(mask), False if mask.dtype == ir.DataType.BOOL else LOWEST)
    (result,) = compile_part(attention.graph, attention.outputs[:1], given=feeds)(feeds)
    return "mean" if result.any() else "zeros"
