"""Scopes keep rows apart that would otherwise share tokens, in a batch or through the cache.

A scope rides in the high bits of an id, and rows share a token only if their ids are equal up to
it, scopes included. So whatever compares or counts rows needs to know nothing of them.
"""

from collections.abc import Mapping, Sequence

from onnxruntime_ep_amx._native import TOKEN_BITS

Scopes = Mapping[int, int]  # By position in a row. Each is from 1 to MOST_SCOPE.

TOKEN_MASK = (1 << TOKEN_BITS) - 1
MOST_SCOPE = (1 << 63 - TOKEN_BITS) - 1


def with_scopes(ids: Sequence[int], scopes: Scopes) -> list[int]:
    scoped = list(ids)
    for position, scope in scopes.items():
        if position < len(scoped):
            scoped[position] |= scope << TOKEN_BITS
    return scoped


def without_scopes(ids: Sequence[int]) -> list[int]:
    return [id & TOKEN_MASK for id in ids]


def shortened(ids: Sequence[int], length: int) -> list[int]:
    """A row's first ids, of which the last takes over the scope of the row's last."""
    start = list(ids[:length])
    if start and ids[-1] > TOKEN_MASK:
        start[-1] = start[-1] & TOKEN_MASK | ids[-1] & ~TOKEN_MASK
    return start
