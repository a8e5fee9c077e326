"""A model's vocabulary as llguidance needs it: each token's bytes, as a reply shows them."""

from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from onnxruntime_ep_amx.text.vocabulary import Vocabulary

_LONGEST_CHARACTER = 4


def grammar_tokenizer(
    tokenizer: TextTokenizer, size: int, ends: Collection[int], markup: Collection[int]
) -> LLTokenizer:
    """`size` is the model's vocabulary. No text of a grammar matches `ends` or `markup`."""
    speller = _Speller(tokenizer, size, {*tokenizer.special_ids, *ends, *markup})
    ends = sorted(id for id in ends if id < size)
    speller.eos_token_id = ends[0] if ends else None
    return LLTokenizer(TokenizerWrapper(speller), eos_token=ends or None)


class _Speller:
    """What `TokenizerWrapper` reads. It is called for the tokens of a text that is forced."""

    bos_token_id = None
    eos_token_id: int | None

    def __init__(self, tokenizer: TextTokenizer, size: int, reserved: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.special_token_ids = [id for id in reserved if id < size]
        self.tokens = Vocabulary(tokenizer).spellings(size)
        for id in self.special_token_ids:
            self.tokens[id] = b"\xff<%d>" % id
        self._short = {
            token: id for id, token in enumerate(self.tokens) if len(token) <= _LONGEST_CHARACTER
        }

    def __call__(self, data: bytes) -> list[int]:
        """The tokenizer's own choice, unless it changes the text, as a normalizer may."""
        text = data.decode()
        # After a line break, SentencePiece puts no space before the text.
        for ids in self._tokenizer.ids([text, f"\n{text}"]):
            spelled = [self.tokens[id] if id < len(self.tokens) else b"\xff" for id in ids]
            for skipped in range(3):
                if b"".join(spelled[skipped:]) == data:
                    return ids[skipped:]
        return self._by_character(text)

    def _by_character(self, text: str) -> list[int]:
        """As far as the vocabulary can spell it."""
        ids: list[int] = []
        for character in map(str.encode, text):
            parts = [character] if character in self._short else [bytes([it]) for it in character]
            if not all(part in self._short for part in parts):
                break
            ids += map(self._short.__getitem__, parts)
        return ids
