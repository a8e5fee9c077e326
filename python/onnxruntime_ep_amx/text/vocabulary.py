"""Token ids back to bytes. A token may hold part of a character, so text comes only later."""

import functools
import re

from onnxruntime_ep_amx.text.tokenizing import TextTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as U+0100 and up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


class Vocabulary:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._is_byte_level = tokenizer.join(["Ã", "©"]) == "é"
        self.spelling = functools.cache(self._spelling)

    def shown(self, id: int, *, is_first: bool = False) -> bytes:
        """What a token adds to a text. SentencePiece shows no space before a text's first."""
        if id in self._tokenizer.special_ids:
            return b""
        return self._spelling(id, after=()) if is_first else self.spelling(id)

    def spellings(self, count: int) -> list[bytes]:
        """Those of the first so many tokens."""
        return [*map(self._spelling, range(count))]

    def _spelling(self, id: int, after: tuple[str, ...] = ("a",)) -> bytes:
        token = self._tokenizer.token(id)
        if token is None:  # A model's vocabulary is often padded beyond its tokenizer's.
            return b""
        text = self._tokenizer.join([*after, token]).removeprefix("".join(after))
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(token):
                return bytes.fromhex(match[1])
            if self._is_byte_level and _BYTE_OF.keys() >= set(token):
                return bytes(map(_BYTE_OF.__getitem__, token))
        return text.encode()
