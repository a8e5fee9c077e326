"""Speculative decoding by prompt lookup: a draft is what followed a reply's last tokens before.

A draft only decides which logits one run computes ahead. Every token is still chosen from its own
logits, which have the same bits either way, so speculation changes no output.
"""

_NGRAM_SIZES = (3, 2)  # The longest match is tried first.


class PromptLookup:
    """Follows one earlier place in `ids`, and trusts it as far as it has been right.

    It is scored against every token, drafted or not. So it costs no model time while it
    misses, and notices at once when the reply starts to quote.
    """

    def __init__(self, ids: list[int]) -> None:
        """`ids` is the reply's own list, prompt included. Call `update` after each new token."""
        self._ids = ids
        self._followers: dict[tuple[int, ...], int] = {}  # Where each n-gram last went on.
        self._indexed = 0
        self._next: int | None = None  # The place of the token that is expected next.
        self._hits = 0  # In a row, from that place.

    def draft(self, most: int) -> list[int]:
        if self._next is None:
            return []
        # A place near the end is a loop, which goes on with the draft itself.
        period = len(self._ids) - self._next
        count = min(most, 2 * self._hits)
        return [self._ids[self._next + step % period] for step in range(count)]

    def update(self) -> None:
        ids = self._ids
        if self._next is not None and ids[self._next] == ids[-1]:
            self._next, self._hits = self._next + 1, self._hits + 1
            return
        for end in range(self._indexed, len(ids)):
            self._followers |= {tuple(ids[end - n : end]): end for n in _NGRAM_SIZES if n <= end}
        self._indexed = len(ids)
        places = (self._followers.get(tuple(ids[-n:])) for n in _NGRAM_SIZES)
        self._next, self._hits = next(filter(None, places), None), 0
