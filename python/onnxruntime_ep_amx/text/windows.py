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
    pieces: list[Piece]
    words: list[Word]
    own_tokens: slice  # Where the row has the pieces.


class Windows:
    """They overlap by a quarter, unless told otherwise. Each starts with `question`, if given."""

    def __init__(
        self,
        tokenizer: TextTokenizer,
        max_tokens: int,
        overlap: int | None = None,
        question: list[int] | None = None,
        *,
        token_types: bool = False,
    ) -> None:
        self._before = [] if question is None else [question]
        self._tokenizer, self._frame = tokenizer, tokenizer.frames[len(self._before) + 1]
        self._token_types = token_types
        self._room = max_tokens - self._frame.size - len(question or [])
        self._step = self._room - (self._room // 4 if overlap is None else overlap)
        if self._step < 1:
            raise no_room(max_tokens)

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

    def _window(self, text: str, ids: list[int], pieces: list[Piece]) -> Window:
        words = find_words(text, pieces, is_word_piece=self._tokenizer.is_word_piece)
        texts = [*self._before, ids]
        type_ids = self._frame.type_ids(texts) if self._token_types else None
        row = Encoded(self._frame.around(texts), type_ids=type_ids)
        stop = len(row.ids) - len(self._frame.closing)
        return Window(row, pieces, words, slice(stop - len(ids), stop))


def whole_texts(inputs: Iterable[Input], tokenizer: TextTokenizer) -> list[Encoded]:
    """Only checks the texts, for a task that tokenizes them as it gets to them."""
    texts, spelling = (one_text(it, index) for index, it in enumerate(inputs)), tokenizer.spelling
    return [Encoded([], spells_special=bool(spelling.search(it)), text=it) for it in texts]


def one_text(items: Input, index: int) -> str:
    try:
        if len(items) != 1 or not isinstance(items[0], str):
            raise AmxError("Each input must be one string, not a pair or a conversation")
        return valid_unicode(items[0])
    except AmxError as error:
        raise TextError(str(error), index) from error
