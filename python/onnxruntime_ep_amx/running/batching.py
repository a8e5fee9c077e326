"""Which rows of token ids run together. A fused model's results do not depend on it."""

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
# The most logits of one run, 128 MB: 220 marked tokens with a vocabulary as large as Qwen's.
_MOST_LOGITS = 2**25


class MarkedRow(NamedTuple):
    ids: list[int]
    marks: int  # How many of its last tokens want the logits of the whole vocabulary.


def batches(
    rows: Sequence[list[int]],
    *,
    fused: bool,
    causal: bool = True,
    budget: int = TOKEN_BUDGET,
    cached: Callable[[list[int]], int] = lambda _: 0,
) -> Iterator[list[int]]:
    """The indices of each batch.

    A fused model computes no padding. If causal it also computes a shared prefix once, so it gets
    rows in dictionary order. Any other model gets rows of similar length. `cached` tells how many
    of a row's first tokens cost nothing, and is asked anew after each batch.
    """
    shares = fused and causal
    order = sorted(range(len(rows)), key=lambda index: rows[index] if shares else len(rows[index]))
    batch: list[int] = []
    distinct = width = free = 0
    for index in order:
        row = rows[index]
        shared = common_length(row, rows[batch[-1]]) if batch and shares else 0
        if shared <= free + 1:  # Or else it leaves the cache where the row before it did.
            free = cached(row)
        distinct, width = distinct + len(row) - max(shared, free), max(width, len(row), 1)
        cells = (len(batch) + 1) * width
        if fused:
            most = max(budget, _PREFIX_AMORTIZATION * (shared - free))
            full = distinct > most or cells > MAX_RUN_TOKENS
        else:
            full = cells > budget
        if batch and full:
            yield batch
            free = cached(row)
            batch, distinct, width = [], len(row) - free, len(row)
        batch.append(index)
    if batch:
        yield batch


def marked_batches(
    rows: Iterable[MarkedRow], vocab_size: int, *, fused: bool
) -> Iterator[list[MarkedRow]]:
    """In their order, and as few as memory allows. The caller keeps the new tokens in bounds."""
    most_cells = MAX_RUN_TOKENS if fused else TOKEN_BUDGET
    batch: list[MarkedRow] = []
    marks = width = 0
    for row in rows:
        marks, width = marks + row.marks, max(width, len(row.ids))
        if batch and (marks * vocab_size > _MOST_LOGITS or (len(batch) + 1) * width > most_cells):
            yield batch
            batch, marks, width = [], row.marks, len(row.ids)
        batch.append(row)
    if batch:
        yield batch


def marked_inputs(rows: Sequence[MarkedRow]) -> dict[str, NDArray[np.int64]]:
    """By slices alone. Between decoding steps the CPU's caches are cold, and each call counts."""
    inputs = np.zeros((3, len(rows), max(1, *(len(row.ids) for row in rows))), np.int64)
    for index, (ids, marks) in enumerate(rows):
        inputs[0, index, : len(ids)] = ids
        inputs[1, index, : len(ids)] = inputs[2, index, len(ids) - marks : len(ids)] = 1
    return {"input_ids": inputs[0], "attention_mask": inputs[1], "logits_mask": inputs[2]}


def pad(rows: Sequence[list[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Ids and mask, padded on the right."""
    lengths = np.array([len(row) for row in rows])
    attended = np.arange(max(1, lengths.max())) < lengths[:, None]
    ids = np.zeros(attended.shape, np.int64)
    ids[attended] = np.fromiter(chain.from_iterable(rows), np.int64)
    return ids, attended.astype(np.int64)
