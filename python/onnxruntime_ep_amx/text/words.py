"""Which of a text's tokens make one word, and so get one label.

The tokenizer says where words start. But SentencePiece parts them only at spaces, and no tokenizer
finds them in a script that has none. There, words are parted between tokens.
"""

import enum
import functools
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

# How the Unicode names of letters begin, in scripts that put no spaces between words.
_UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "BOPOMOFO", "HIRAGANA", "KATAKANA", "HALFWIDTH KATAKANA", "YI "),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "TAI ", "NEW TAI LUE", "JAVANESE", "BALINESE"),
)
_JOINERS = "\xad\u200c\u200d\u2060"  # Invisible, and found within words.
_SENTENCEPIECE_SPACE = "▁"


class Piece(NamedTuple):
    """A token in its place, which is counted in characters of the text."""

    spelling: str
    start: int
    end: int
    starts_word: bool  # As the tokenizer has it.


class Word(NamedTuple):
    first_token: int
    start: int
    end: int


class _Kind(enum.Enum):
    LETTER = enum.auto()  # Or a digit.
    UNSPACED_LETTER = enum.auto()
    MARK = enum.auto()  # Such as an accent or a vowel sign.
    OTHER = enum.auto()


def find_words(text: str, pieces: Iterable[Piece], *, is_word_piece: bool) -> list[Word]:
    """White space is no part of any word."""
    words: list[Word] = []
    after_space = False  # After a token that is a word's opening space, and no more.
    for index, (spelling, start, end, starts_word) in enumerate(pieces):
        covered = text[start:end]
        start, end = end - len(covered.lstrip()), start + len(covered.rstrip())
        if start >= end or spelling == _SENTENCEPIECE_SPACE:
            after_space = starts_word or spelling == _SENTENCEPIECE_SPACE
            continue
        if words and _continues(text, words[-1], start, starts_word or after_space, is_word_piece):
            words[-1] = words[-1]._replace(end=max(end, words[-1].end))
        else:
            # A model learns a word's label at its first token, even if that is only the space.
            is_second = after_space and not starts_word and _kind(text[start]) is _Kind.LETTER
            words.append(Word(index - is_second, start, end))
        after_space = False
    return words


def _continues(text: str, word: Word, start: int, starts_word: bool, is_word_piece: bool) -> bool:
    if start < word.end:  # Several tokens hold the bytes of one character.
        return True
    between = text[word.end : start]  # What the normalizer has dropped, if not spaces.
    if any(map(str.isspace, between)):
        return False
    if (after := _kind(text[start])) is _Kind.MARK:
        return True
    last = word.end - 1
    while last > word.start and _kind(text[last]) is _Kind.MARK:
        last -= 1
    if _Kind.UNSPACED_LETTER in (before := _kind(text[last]), after):
        return False
    if is_word_piece:
        return not starts_word
    follows_mark = last < word.end - 1  # GPT-2's pattern takes that for punctuation.
    return before is after is _Kind.LETTER and (follows_mark or not starts_word)


@functools.lru_cache(maxsize=1 << 14)
def _kind(character: str) -> _Kind:
    if unicodedata.category(character).startswith("M") or character in _JOINERS:
        return _Kind.MARK
    if character.isalpha() and unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS):
        return _Kind.UNSPACED_LETTER
    return _Kind.LETTER if character.isalnum() else _Kind.OTHER
