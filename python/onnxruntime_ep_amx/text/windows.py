"""A text of any length as overlapping windows of tokens, each with its words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.encoding import Encoded, Input, TextError
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, valid_unicode
from onnxruntime_ep_amx.text.truncation import no_room
from onnxruntime_ep_amx.text.words import Piece, Word, find_words


class Window(NamedTuple):
    row: Encoded  # In the tokenizer's frame.
    words: list[Word]


class Windows:
    def __init__(self, tokenizer: TextTokenizer, max_tokens: int) -> None:
        self._tokenizer, self._frame = tokenizer, tokenizer.frames[1]
        self._room = max_tokens - self._frame.size
        if self._room < 1:
            raise no_room(max_tokens)
        self._step = self._room - self._room // 4

    def encode(self, inputs: Iterable[Input]) -> list[Encoded]:
        """Only checks the texts. They are tokenized as `split` gets to them."""
        texts = (one_text(items, index) for index, items in enumerate(inputs))
        spelling = self._tokenizer.spelling
        return [Encoded([], spells_special=bool(spelling.search(it)), text=it) for it in texts]

    def split(self, text: str) -> Iterator[Window]:
        """An empty text has one too."""
        ids: list[int] = []
        pieces: list[Piece] = []
        for stretch in self._tokenizer.stretches(text):
            ids += (new := stretch.ids.tolist())
            spellings = (self._tokenizer.token(id) or "" for id in new)
            pieces += map(
                Piece, spellings, *stretch.offsets.T.tolist(), stretch.starts_word.tolist()
            )
            while len(ids) > self._room:
                yield self._window(text, ids[: self._room], pieces[: self._room])
                del ids[: self._step], pieces[: self._step]
        yield self._window(text, ids, pieces)

    def own_tokens(self, length: int) -> slice:
        """Those of a window that are not its frame."""
        return slice(len(self._frame.opening), length - len(self._frame.closing))

    def _window(self, text: str, ids: list[int], pieces: list[Piece]) -> Window:
        words = find_words(text, pieces, is_word_piece=self._tokenizer.is_word_piece)
        return Window(Encoded(self._frame.around([ids])), words)


def one_text(items: Input, index: int) -> str:
    try:
        if len(items) != 1 or not isinstance(items[0], str):
            raise AmxError("Each input must be one string, not a pair or a conversation")
        return valid_unicode(items[0])
    except AmxError as error:
        raise TextError(str(error), index) from error
