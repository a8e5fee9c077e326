"""A tokenizer that can tell the special tokens of a template from those that a text spells."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.long_texts import WINDOW, Stretch, stretches

# More than most text needs, so that one look at a long text is usually enough.
_CHARACTERS_PER_TOKEN = 8
_CHARACTERS_AT_ONCE = 1 << 17  # The tokenizer's own results take some 100 bytes a token.
# Cutting a text can change the tokens of the word that is cut, which are fewer than this.
CUT_WORD_TOKENS = 128
# Whether tokens depend on where reading began is seen on so many characters, from these starts.
_PROBE_CHARACTERS, _PROBE_SHIFTS = 256, (0, 1, 2, 3, 5, 8)


def load_tokenizer(file: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise AmxError(f"Cannot read the tokenizer {file}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


class _Part(NamedTuple):
    text: int | None  # Which text goes here, or None for tokens that the tokenizer adds.
    ids: list[int]
    type_id: int


class Frame:
    """What a tokenizer puts around one text or a pair, such as [CLS] A [SEP] B [SEP]."""

    def __init__(self, tokenizer: Tokenizer, texts: int) -> None:
        probe = tokenizer.encode("a", "a" if texts == 2 else None)
        tokens = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        self._parts = [
            _Part(text, [id for *_, id in run] if text is None else [], type_id)
            for (text, type_id), run in groupby(tokens, key=lambda token: token[:2])
        ]
        self.size = sum(len(part.ids) for part in self._parts)
        self.opening = self._parts[0].ids if self._parts else []
        self.closing = self._parts[-1].ids if self._parts else []

    def around(self, texts: Sequence[list[int]]) -> list[int]:
        ids: list[int] = []
        for part in self._parts:
            ids += part.ids if part.text is None else texts[part.text]
        return ids

    def type_ids(self, texts: Sequence[list[int]]) -> list[int]:
        types: list[int] = []
        for part in self._parts:
            types += [part.type_id] * len(part.ids if part.text is None else texts[part.text])
        return types

    def remove_from(self, texts: Sequence[list[int]]) -> None:
        """An opening or closing token stands once, even if the formatted text has it too."""
        if self.opening and texts[0][:1] == self.opening:
            del texts[0][0]
        if self.closing and texts[-1][-1:] == self.closing:
            del texts[-1][-1]


class TextTokenizer:
    """Reads a special token's spelling as ordinary characters, unless `mark` has been there.

    Marking swaps each special token for a random alias, which no text holds, and which the
    tokenizer knows as an added token. With `special_tokens`, every spelling is its token.
    """

    def __init__(self, tokenizer: Tokenizer, *, special_tokens: bool, never_special: bool) -> None:
        """Takes `tokenizer` over. With `never_special`, not even a template can spell one."""
        self._tokenizer, self.reads_special = tokenizer, special_tokens
        self.is_word_piece = isinstance(tokenizer.model, models.WordPiece)
        self.frames = {texts: Frame(tokenizer, texts) for texts in (1, 2)}
        every_added = tokenizer.get_added_tokens_decoder()
        added = {} if never_special else every_added
        self.special_ids = {id for id, token in every_added.items() if token.special}
        plain = {id: token for id, token in added.items() if token.special and not special_tokens}
        tokenizer.encode_special_tokens = never_special or not special_tokens

        self._aliases = {token.content: f"<{secrets.token_hex(16)}>" for token in plain.values()}
        tokenizer.add_tokens([_alias(t, self._aliases[t.content]) for t in plain.values()])
        self._real_ids = {
            cast(int, tokenizer.token_to_id(self._aliases[token.content])): id
            for id, token in plain.items()
        }
        self.spellings: Collection[str] = self._aliases.keys()
        longest_first = sorted(self.spellings, key=len, reverse=True)
        self.spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        if plain and isinstance(tokenizer.model, models.Unigram):
            _break_up(tokenizer, self.spellings)

    def mark(self, formatted: str) -> str:
        return self.spelling.sub(lambda match: self._aliases[match[0]], formatted)

    def ids(self, texts: list[str]) -> list[list[int]]:
        """With no frame. Aliases keep their own ids until `unmark`."""
        short = (
            encoding.ids
            for some in _in_batches(text for text in texts if len(text) <= WINDOW)
            for encoding in self._tokenizer.encode_batch_fast(some, add_special_tokens=False)
        )
        return [
            next(short)
            if len(text) <= WINDOW
            else [id for stretch in self.stretches(text) for id in stretch.ids.tolist()]
            for text in texts
        ]

    def stretches(self, text: str) -> Iterator[Stretch]:
        """A text of any length in little memory. It is read only as far as they are asked for."""
        yield from stretches(self._tokenizer, valid_unicode(text))

    def unmark(self, ids: list[int]) -> list[int]:
        return [self._real_ids.get(id, id) for id in ids]

    def token(self, id: int) -> str | None:
        """As the vocabulary spells it. An alias is not a token of the model's."""
        return None if id in self._real_ids else self._tokenizer.id_to_token(id)

    def join(self, tokens: list[str]) -> str:
        """The text of tokens that are spelled as in the vocabulary."""
        decoder = self._tokenizer.decoder
        return str(decoder.decode(tokens)) if decoder else " ".join(tokens)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Where each token starts and ends, in characters of `text`."""
        return [(a, b) for stretch in self.stretches(text) for a, b in stretch.offsets.tolist()]

    def clip(self, text: str, tokens: int, side: Side) -> str:
        """The text, or enough of its kept end to exceed `tokens`: the rest is never tokenized."""
        size = found = 0
        step = min(_CHARACTERS_PER_TOKEN * max(tokens, 1), WINDOW)
        while size + step < len(text):
            start = size if side == "right" else len(text) - size - step
            found += len(self.ids([valid_unicode(text[start : start + step])])[0])
            size += step
            if found > tokens:
                kept = text[:size] if side == "right" else text[self._in_step(text, start) :]
                return valid_unicode(kept)
            found -= CUT_WORD_TOKENS
            step = min(2 * step, WINDOW)
        return valid_unicode(text)

    def _in_step(self, text: str, position: int) -> int:
        """A start from which reading gives the whole text's tokens by `position`.

        Usually any will do, but a long number or a run of one character is divided from its start.
        """
        start = position - _PROBE_CHARACTERS
        if start < max(_PROBE_SHIFTS):
            return 0
        probes = [valid_unicode(text[start - shift : position]) for shift in _PROBE_SHIFTS]
        if len({tuple(ids[-3:]) for ids in self.ids(probes)}) == 1:
            return start
        reaching = (it for it in self.stretches(text) if it.window.stop >= position)
        return next(reaching).window.start


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AmxError(f"A text is not valid Unicode: it holds {text[error.start]!a}") from error
    return text


def _in_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = list[str](), 0
    for text in texts:
        if size + len(text) > _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    yield batch


def _alias(token: AddedToken, spelling: str) -> AddedToken:
    return AddedToken(
        spelling, normalized=token.normalized, lstrip=token.lstrip, rstrip=token.rstrip
    )


def _break_up(tokenizer: Tokenizer, spellings: Collection[str]) -> None:
    """A unigram model has the special tokens among its pieces, and would find them by itself."""
    starts = "|".join(f"{re.escape(each[0])}(?={re.escape(each[1:])})" for each in spellings)
    split = pre_tokenizers.Split(Regex(starts), "merged_with_previous")
    earlier = tokenizer.pre_tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([earlier, split]) if earlier else split
