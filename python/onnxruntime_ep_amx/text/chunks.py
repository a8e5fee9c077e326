"""A text of any length as chunks that each fit a row, cut at the largest boundaries that do."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder
from onnxruntime_ep_amx.text.long_texts import WINDOW
from onnxruntime_ep_amx.text.prompts import Prompt
from onnxruntime_ep_amx.text.truncation import no_room

# The splitter's time grows with the square of a line's length, so it gets a stretch at a time.
_STRETCH_CHARACTERS_PER_TOKEN = 64
_LEAST_ROOM = 4  # One character may take a token for each of its bytes.


class Passage(NamedTuple):
    start: int
    end: int
    row: Encoded


class Chunker:
    """`max_tokens` bounds a whole row, with its prompt. `overlap` counts only the text's tokens."""

    def __init__(self, encoder: Encoder, prompt: Prompt, max_tokens: int, overlap: int) -> None:
        # What is cut here is too long in any case.
        self._encoder, self._prompt = encoder.varied(max_tokens=2 * max_tokens + WINDOW), prompt
        self._max_tokens, self._overhead = max_tokens, len(self._row("").ids)
        room = max_tokens - self._overhead
        if room < _LEAST_ROOM:
            raise no_room(max_tokens)
        if not 0 <= overlap < room:
            raise AmxError(f"overlap must be from 0 to {room - 1}, not {overlap}")
        self._room, self._overlap = room, overlap
        self._stretch = max(WINDOW, _STRETCH_CHARACTERS_PER_TOKEN * room)

    def split(self, text: str) -> Iterator[Passage]:
        """Only white space lies outside of them."""
        splitter = TextSplitter.from_callback(self._size, self._room, self._overlap)
        start = 0
        while start < len(text):
            stop = start + self._stretch
            found = _uninterrupted(splitter.chunk_indices, text[start:stop])
            if stop < len(text) and found and found[-1][0]:
                stop = start + found.pop()[0]  # The stretch may have cut its last chunk short.
            for offset, chunk in found:
                row = self._row(chunk)
                if len(row.ids) > self._max_tokens:  # One character with many tokens.
                    raise no_room(self._max_tokens)
                yield Passage(start + offset, start + offset + len(chunk), row)
            start = stop

    def _row(self, text: str) -> Encoded:
        return self._encoder.encode([[text]], *self._prompt)[0]

    def _size(self, text: str) -> int:
        return max(len(self._row(text).ids) - self._overhead, 0)


def _uninterrupted(
    split: Callable[[str], list[tuple[int, str]]], text: str
) -> list[tuple[int, str]]:
    """In a thread, as Ctrl-C within its callback would make the splitter panic."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(split, text).result()
