"""From a reply's bytes to text that is safe to show: whole characters, and no stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self._stop_strings = stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""  # The end of the text, which could be the start of a stop string.
        self.stopped = False

    def add(self, data: bytes, *, is_last: bool = False) -> str:
        """The text that `data` makes certain."""
        text = self._held + self._decoder.decode(data, is_last)
        if found := [at for stop in self._stop_strings if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if self._begins_stop(text[at:]))
        certain = len(text) if is_last else next(doubtful, len(text))
        self._held = text[certain:]
        return text[:certain]

    def _begins_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop_strings)
