"""A text of any length as overlapping windows of tokens, each with its place in the text."""

from collections.abc import Iterable, Iterator

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.text.encoding import Encoded, Input, TextError
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, valid_unicode
from onnxruntime_ep_amx.text.truncation import no_room


class Windows:
    def __init__(self, tokenizer: TextTokenizer, max_tokens: int) -> None:
        self._tokenizer, self._frame = tokenizer, tokenizer.frames[1]
        self._room = max_tokens - self._frame.size
        if self._room < 1:
            raise no_room(max_tokens)
        self.overlap = self._room // 4
        self.opening = len(self._frame.opening)  # The tokens before a window's first own one.

    def encode(self, inputs: Iterable[Input]) -> list[Encoded]:
        return whole_texts(self._tokenizer, inputs)

    def split(self, whole: Encoded) -> Iterator[Encoded]:
        """Each window in its frame. An empty text has one too."""
        step = self._room - self.overlap
        for start in range(0, max(len(whole.ids) - self.overlap, 1), step):
            part = slice(start, start + self._room)
            yield Encoded(self._frame.around([whole.ids[part]]), spans=whole.spans[part])


def whole_texts(tokenizer: TextTokenizer, inputs: Iterable[Input]) -> list[Encoded]:
    """Each text uncut, with its spans and without the tokenizer's frame."""
    texts = [_text(items, index) for index, items in enumerate(inputs)]
    return [
        Encoded(ids, spells_special=bool(tokenizer.spelling.search(text)), spans=spans)
        for text, (ids, spans) in zip(texts, tokenizer.spans(texts), strict=True)
    ]


def _text(items: Input, index: int) -> str:
    try:
        if len(items) != 1 or not isinstance(items[0], str):
            raise AmxError("Each input must be one string, not a pair or a conversation")
        return valid_unicode(items[0])
    except AmxError as error:
        raise TextError(str(error), index) from error
