"""From a reply's bytes to text that is safe to show: whole characters, and no stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Sequence


class TextStream:
    """A stop string counts in what the model wrote, special tokens included, and in what shows."""

    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._longest = max(map(len, stop_strings), default=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # The end of what was written, which could be the start of a stop string.
        self._shown: list[int] = []  # The places in it that are to be shown.
        self.stopped = False

    def add(self, data: bytes, hidden: str = "", *, is_last: bool = False) -> str:
        """The text that a token makes certain. A special one has no `data`, and is `hidden`."""
        text = self._decoder.decode(data, is_last)
        self._shown += range(len(self._held), len(self._held) + len(text))
        self._held += text + hidden
        certain = self._first(self._find_stop)
        self.stopped = certain < len(self._held)
        if not (self.stopped or is_last):
            certain = self._first(self._find_start_of_stop)
        count = bisect_left(self._shown, certain)
        text = self._text(self._shown[:count])
        self._held, self._shown = self._held[certain:], [at - certain for at in self._shown[count:]]
        return text

    def _first(self, find: Callable[[str], int]) -> int:
        """`find` gives a place in a text, or else its length."""
        in_shown = find(self._text(self._shown))
        return min([find(self._held), *self._shown[in_shown : in_shown + 1]])

    def _text(self, places: list[int]) -> str:
        return "".join(self._held[at] for at in places)

    def _find_stop(self, text: str) -> int:
        return min((at for at in map(text.find, self._stop_strings) if at >= 0), default=len(text))

    def _find_start_of_stop(self, text: str) -> int:
        places = range(max(len(text) - self._longest, 0), len(text))
        stops = self._stop_strings
        return next((at for at in places if any(s.startswith(text[at:]) for s in stops)), len(text))
