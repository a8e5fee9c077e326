"""Which rows of token ids run together. A fused model's results do not depend on it."""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.text.tokenizing import common_length

# Enough tokens to make reading the weights a small cost, and few enough to keep activations small.
TOKEN_BUDGET = 2048
# The operators' limit on uncached tokens. Counting every cell bounds the input arrays, and holds
# even if another thread evicts what was cached.
MAX_RUN_TOKENS = 131_072
# A batch may outgrow the budget until it computes this many times the prefix that the next batch
# would have to compute again, as a reranker's long query would be.
_PREFIX_AMORTIZATION = 12
# The most logits of one run, 128 MB: 220 positions with a vocabulary as large as Qwen's.
_MOST_LOGITS = 2**25


class LogitsRow(NamedTuple):
    ids: list[int]
    logits_to_keep: int  # How many of its last positions want those of the whole vocabulary.


class BatchCost:
    """What one run computes, as rows join it in any order.

    A fused model computes no padding. If causal it also computes a shared prefix once, and none of
    a row's first tokens that are `cached`. Each row brings `extra` tokens beside its own.
    """

    def __init__(
        self,
        *,
        fused: bool,
        causal: bool = True,
        cached: Callable[[list[int]], int] = lambda _: 0,
        extra: int = 0,
    ) -> None:
        self.shares_prefixes = fused and causal
        self._fused, self._cached, self._extra = fused, cached, extra
        self._sorted: list[tuple[list[int], int]] = []  # Each row, and how much of it is cached.
        self._rows = self._width = self._distinct = self._logits = 0
        self.saved = 0  # How many more tokens the last row would cost in a batch of its own.

    @property
    def tokens(self) -> int:
        own = self._distinct if self._fused else self._rows * self._width
        return own + self._rows * self._extra

    def add(self, ids: list[int], logits: int = 0) -> int:
        """Gives the tokens that the batch now has."""
        free = self._free(ids) if self.shares_prefixes else 0
        self._rows, self._width = self._rows + 1, max(self._width, len(ids), 1)
        self._distinct += max(len(ids) - free, 1)
        self._logits += logits
        return self.tokens

    def fits(self, budget: int) -> bool:
        is_possible = self._rows * self._width <= MAX_RUN_TOKENS and self._logits <= _MOST_LOGITS
        return is_possible and self.tokens <= budget

    def _free(self, ids: list[int]) -> int:
        place = bisect(self._sorted, (ids,))
        neighbours = self._sorted[max(place - 1, 0) : place + 1]
        shared, cached = max(
            ((common_length(ids, other), its) for other, its in neighbours), default=(0, 0)
        )
        if shared <= cached + 1:  # Or else it leaves the cache where its neighbour did.
            cached = self._cached(ids)
        self._sorted.insert(place, (ids, cached))
        self.saved = max(shared - cached, 0)
        return max(shared, cached)


def batches(
    rows: Sequence[list[int]], new_cost: Callable[[], BatchCost], budget: int = TOKEN_BUDGET
) -> Iterator[list[int]]:
    """The indices of each batch: of rows that begin alike if that saves work, or of like length.

    Each is made when it is asked for, and so counts what those before it have left in the cache.
    """
    batch, cost = list[int](), new_cost()
    keys = rows if cost.shares_prefixes else [*map(len, rows)]
    for index in sorted(range(len(rows)), key=keys.__getitem__):
        cost.add(rows[index])
        if batch and not cost.fits(max(budget, _PREFIX_AMORTIZATION * cost.saved)):
            yield batch
            batch, cost = [], new_cost()
            cost.add(rows[index])
        batch.append(index)
    if batch:
        yield batch


def logits_batches(
    rows: Iterable[LogitsRow], vocab_size: int, *, fused: bool
) -> Iterator[list[LogitsRow]]:
    """In their order, and as few as memory allows.

    The caller keeps the new tokens in bounds, so no decoding step searches for shared prefixes.
    """
    batch, cost = list[LogitsRow](), BatchCost(fused=fused, causal=False)
    for row in rows:
        cost.add(row.ids, logits := row.logits_to_keep * vocab_size)
        if batch and not cost.fits(MAX_RUN_TOKENS if fused else TOKEN_BUDGET):
            yield batch
            batch, cost = [], BatchCost(fused=fused, causal=False)
            cost.add(row.ids, logits)
        batch.append(row)
    if batch:
        yield batch


def logits_inputs(rows: Sequence[LogitsRow]) -> dict[str, NDArray[np.int64]]:
    """By slices alone. Between decoding steps the CPU's caches are cold, and each call counts."""
    inputs = np.zeros((3, len(rows), max(1, *(len(row.ids) for row in rows))), np.int64)
    for index, (ids, kept) in enumerate(rows):
        inputs[0, index, : len(ids)] = ids
        inputs[1, index, : len(ids)] = inputs[2, index, len(ids) - kept : len(ids)] = 1
    return {"input_ids": inputs[0], "attention_mask": inputs[1], "logits_mask": inputs[2]}


def pad(rows: Sequence[list[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Ids and mask, padded on the right."""
    lengths = np.array([len(row) for row in rows])
    attended = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.zeros(attended.shape, np.int64)
    ids[attended] = np.fromiter(chain.from_iterable(rows), np.int64)
    return ids, attended.astype(np.int64)
