"""Which rows of token ids run together. A fused model's results do not depend on it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

# Enough tokens to make reading the weights a small cost, and few enough to keep activations small.
TOKEN_BUDGET = 2048
# The operators' limit on attended tokens. Counting padding too also bounds the input arrays.
MAX_RUN_TOKENS = 131_072
# A batch may outgrow the budget until it computes this many times the prefix that the next batch
# would have to compute again, as a reranker's long query would be.
_PREFIX_AMORTIZATION = 12


def batches(rows: Sequence[list[int]], *, fused: bool) -> Iterator[list[int]]:
    """The indices of each batch.

    A fused model computes no padding, and a shared prefix once, so it gets rows in dictionary
    order. A standard graph computes everything, so it gets rows of similar length.
    """
    order = sorted(range(len(rows)), key=lambda index: rows[index] if fused else len(rows[index]))
    batch: list[int] = []
    distinct = width = 0
    for index in order:
        row = rows[index]
        shared = _common_length(row, rows[batch[-1]]) if batch else 0
        distinct, width = distinct + len(row) - shared, max(width, len(row), 1)
        cells = (len(batch) + 1) * width
        if fused:
            budget = max(TOKEN_BUDGET, _PREFIX_AMORTIZATION * shared)
            full = distinct > budget or cells > MAX_RUN_TOKENS
        else:
            full = cells > TOKEN_BUDGET
        if batch and full:
            yield batch
            batch, distinct, width = [], len(row), len(row)
        batch.append(index)
    if batch:
        yield batch


def pad(rows: Sequence[list[int]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Ids and mask, padded on the right."""
    ids = np.zeros((len(rows), max(1, *map(len, rows))), np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        ids[index, : len(row)] = row
        mask[index, : len(row)] = 1
    return ids, mask


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
