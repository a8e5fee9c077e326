"""Making an input fit: by cutting its ids as transformers does, or its texts inside a template."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer


def cut_ids(
    texts: Sequence[list[int]], room: int, side: Side, *, first_is_longer: bool = False
) -> list[list[int]]:
    """The longer of a pair is cut first, and keeps the odd token if both are cut."""
    counts = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        counts = [room - shorter, shorter] if first_is_longer else [shorter, room - shorter]
    return [
        ids[:count] if side == "right" else ids[max(len(ids) - count, 0) :]
        for ids, count in zip(texts, counts, strict=True)
    ]


class TextCutter:
    """Cuts texts between their tokens, so that what is left can be tokenized in its template."""

    def __init__(self, tokenizer: TextTokenizer, max_tokens: int, side: Side) -> None:
        self._tokenizer, self._max_tokens, self._side = tokenizer, max_tokens, side

    def to_limit(self, text: str) -> str:
        cuts = self._cuts(text)
        return self._cut(text, cuts[self._max_tokens]) if len(cuts) > self._max_tokens else text

    def to_fit(
        self, texts: Sequence[str], uses: Sequence[int], measure: Callable[[Sequence[str]], int]
    ) -> Sequence[str]:
        """Drops tokens from the longer text until `measure`, the prompt's length, is in bounds."""
        while (excess := measure(texts) - self._max_tokens) > 0:
            cuts, sizes = [self._cuts(text) for text in texts], dict[int, int]()
            while excess > 0:
                longest = max(reversed(range(len(texts))), key=lambda index: len(cuts[index]))
                if len(cuts[longest]) <= 1:
                    raise no_room(self._max_tokens)
                sizes[longest] = cuts[longest].pop()
                excess -= uses[longest]
            texts = [
                self._cut(text, sizes[index]) if index in sizes else text
                for index, text in enumerate(texts)
            ]
        return texts

    def _cuts(self, text: str) -> list[int]:
        """How many characters are left if 0, 1, 2... tokens are kept."""
        offsets = self._tokenizer.offsets(text)
        if self._side == "right":
            return [start for start, _ in offsets]
        return [len(text) - end for _, end in reversed(offsets)]

    def _cut(self, text: str, characters: int) -> str:
        characters = min(characters, len(text) - 1)
        return text[:characters] if self._side == "right" else text[len(text) - characters :]


def no_room(max_tokens: int) -> AmxError:
    return AmxError(
        f"The template, instruction and special tokens leave no room for a text in {max_tokens} "
        "tokens: raise max_tokens"
    )
