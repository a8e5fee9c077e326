"""Guessing a reply's next tokens from where its last few stood before (prompt lookup).

A guess only decides which logits one run computes ahead. Every token is still chosen from its own
logits, which have the same bits either way, so guessing changes no output.
"""

_NGRAM_SIZES = (3, 2)  # The longest match is tried first.


class Guesser:
    """Follows one earlier place in `ids`, and trusts it as far as it has been right.

    It is scored against every token, whether it guessed or not. So it costs no model time while it
    misses, and notices at once when the reply starts to quote.
    """

    def __init__(self, ids: list[int]) -> None:
        """`ids` is the reply's own list, prompt included. Call `update` after each new token."""
        self._ids = ids
        self._followers: dict[tuple[int, ...], int] = {}  # Where each n-gram last went on.
        self._indexed = 0
        self._source: int | None = None  # The place of the token that is expected next.
        self._hits = 0  # In a row, from that place.

    def guess(self, most: int) -> list[int]:
        if self._source is None:
            return []
        # A source near the end is a loop, which goes on with the guess itself.
        period = len(self._ids) - self._source
        count = min(most, 2 * self._hits)
        return [self._ids[self._source + step % period] for step in range(count)]

    def update(self) -> None:
        ids = self._ids
        if self._source is not None and ids[self._source] == ids[-1]:
            self._source, self._hits = self._source + 1, self._hits + 1
            return
        for end in range(self._indexed, len(ids)):
            self._followers |= {tuple(ids[end - n : end]): end for n in _NGRAM_SIZES if n <= end}
        self._indexed = len(ids)
        places = (self._followers.get(tuple(ids[-n:])) for n in _NGRAM_SIZES)
        self._source, self._hits = next(filter(None, places), None), 0
