"""A long text's tokens, a stretch at a time. Whole, a text takes hundreds of bytes a character.

The text is read in windows that overlap. Near its ends a window's tokens may be wrong, so two are
joined in the middle of their overlap, and only if they agree there.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

WINDOW = 1 << 15  # In characters, as are these two.
_OVERLAP = 2048
_AGREEMENT = 256  # On each side of a seam.
# In a run of one character, a space that the tokenizer puts first moves every token. A window that
# starts a little later is in step again.
_SHIFTS = 32


class Stretch(NamedTuple):
    ids: NDArray[np.int64]
    offsets: NDArray[np.int64]  # [tokens, 2], in characters of the whole text.
    starts_word: NDArray[np.bool_]  # Where the tokenizer's own division has a new word.
    window: range  # Read from its start, the text has these tokens too.

    def ending_in(self, start: int, stop: int) -> "Stretch":
        part = slice(*np.searchsorted(self.offsets[:, 1], [start, stop]))
        return Stretch(self.ids[part], self.offsets[part], self.starts_word[part], self.window)


def stretches(tokenizer: Tokenizer, text: str) -> Iterator[Stretch]:
    """Together they are the tokens of the whole text, with no frame."""

    def read(start: int, size: int = WINDOW) -> Stretch:
        window = range(start, min(start + size, len(text)))
        # Unlike `encode`, this lets other threads run.
        (found,) = tokenizer.encode_batch([text[start : window.stop]], add_special_tokens=False)
        offsets = np.array(found.offsets, np.int64).reshape(-1, 2) + start
        starts_word = np.diff(np.array(found.word_ids, np.int64), prepend=-1) != 0
        return Stretch(np.array(found.ids, np.int64), offsets, starts_word, window)

    current, seam = read(0), 0
    while (window := current.window).stop < len(text):
        next_seam = window.stop - _OVERLAP // 2
        start = _token_boundary(current, window.stop - _OVERLAP)
        shifted = map(read, range(start, start + _SHIFTS))
        if following := next((it for it in shifted if _agree(current, it, next_seam)), None):
            yield current.ending_in(seam, next_seam)
            seam = next_seam
        else:
            following = read(window.start, 2 * len(window))
        current = _take_over(current, following, seam, len(text))
    yield current


class TokenCount:
    """Reads no further in a text than a comparison needs, and never twice."""

    def __init__(self, unread: Iterator[Stretch]) -> None:
        self._counted, self._unread = 0, unread

    def __gt__(self, other: Self) -> bool:
        while True:
            behind = self if self._counted <= other._counted else other
            if (stretch := next(behind._unread, None)) is None:
                return behind is not self
            behind._counted += len(stretch.ids)


def _token_boundary(stretch: Stretch, position: int) -> int:
    """The next, if there is one near."""
    ends = stretch.ending_in(position, position + _AGREEMENT).offsets[:, 1]
    return int(ends[0]) if len(ends) else position


def _agree(one: Stretch, other: Stretch, seam: int) -> bool:
    one, other = (it.ending_in(seam - _AGREEMENT, seam + _AGREEMENT) for it in (one, other))
    same_ends = np.array_equal(one.offsets[:, 1], other.offsets[:, 1])
    return same_ends and np.array_equal(one.ids, other.ids)


def _take_over(earlier: Stretch, later: Stretch, seam: int, length: int) -> Stretch:
    """The later's tokens from the seam on. One for unknown text may have begun windows ago."""
    earlier, later = (it.ending_in(seam, length + 1) for it in (earlier, later))
    if len(earlier.ids) and len(later.ids) and earlier.offsets[0, 0] < seam:
        later.offsets[0, 0], later.starts_word[0] = earlier.offsets[0, 0], earlier.starts_word[0]
    return later
