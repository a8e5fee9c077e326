"""Texts to token ids, through a template.

The ids are those of the filled-in template tokenized whole, but for two things: only the template
can spell a special token, and only the texts are cut to fit.
"""

import re
import secrets
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, cast

from tokenizers import AddedToken, Tokenizer

from onnxruntime_ep_amx.messages import AmxError

# The formats that Qwen3-Reranker and Qwen3-Embedding were trained on.
QWEN3_RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN3_RERANKER_LABELS = {"no": "no", "yes": "yes"}
QWEN3_RERANKER_INSTRUCTION = (
    "Given a web search query, retrieve relevant passages that answer the query"
)
QWEN3_EMBEDDING_TEMPLATE = "Instruct: {instruction}\nQuery:{text}"

_PLACEHOLDER = re.compile(r"\{(text|query|document|instruction)\}")
_TEXT, _PAIR = ("text",), ("query", "document")
_FORMS: dict[str, list[tuple[str, ...]]] = {
    "classify": [_TEXT, _PAIR],
    "rerank": [_PAIR],
    "embed": [_TEXT],
}

# More than most text needs, so that one look at the head of a long text is usually enough.
_CHARACTERS_PER_TOKEN = 8


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool


class Prompt:
    """A tokenizer and a task's template. Without a template, texts go in as they are."""

    def __init__(
        self, tokenizer_file: Path, template: str | None, *, task: str, max_tokens: int
    ) -> None:
        if max_tokens < 1:
            raise AmxError(f"max_tokens must be at least 1, not {max_tokens}")
        if template is None and task == "embed":
            template = QWEN3_EMBEDDING_TEMPLATE
        self._task = task
        self._max_tokens = max_tokens
        self._template = template
        self._fields = () if template is None else _text_fields(template, task)
        self._tokenizer = load_tokenizer(tokenizer_file)
        self._aliases, self._aliased_ids = _alias_special_tokens(self._tokenizer, template or "")
        self._aliased_template = template and _replace(template, self._aliases)
        self.fixed_start()  # Refuses a template that leaves no room for a text.

    def encode(self, texts: Sequence[str], instruction: str | None = None) -> Encoded:
        """One text, or a pair, as at most `max_tokens` ids. The longer of a pair is cut first."""
        self._check(texts, instruction)
        kept = [self._head(text) for text in texts]
        instruction = instruction and self._head(instruction)
        while len(ids := self._tokenize(kept, instruction)) > self._max_tokens:
            kept = self._shorten(kept, excess=len(ids) - self._max_tokens)
        return Encoded(ids, truncated=kept != list(texts))

    def fixed_start(self) -> list[int]:
        """The ids that every text's prompt starts with, when no instruction is given."""
        count = len(self._fields or _FORMS[self._task][0])
        one, other = (self.encode([probe] * count).ids for probe in ("a", "."))
        return [
            a for a, _ in takewhile(lambda ids: ids[0] == ids[1], zip(one, other, strict=False))
        ]

    def fill(self, texts: Sequence[str], instruction: str | None = None) -> list[str]:
        """What a plain tokenizer would be given: the filled-in template, or else the texts."""
        return self._fill(self._template, texts, instruction)

    def _fill(
        self, template: str | None, texts: Sequence[str], instruction: str | None
    ) -> list[str]:
        # An embedder instructs its queries only: documents go in bare.
        if template is None or (
            self._task == "embed" and instruction is None and "{instruction}" in template
        ):
            return list(texts)
        values = dict(zip(self._fields, texts, strict=True))
        values["instruction"] = QWEN3_RERANKER_INSTRUCTION if instruction is None else instruction
        return [_PLACEHOLDER.sub(lambda match: values[match[1]], template)]

    def _check(self, texts: Sequence[str], instruction: str | None) -> None:
        for text in [*texts, instruction or ""]:
            if not isinstance(text, str):
                raise AmxError(f"A text must be a string, not {type(text).__name__}")
        forms = [self._fields] if self._fields else _FORMS[self._task]
        if len(texts) not in map(len, forms):
            wanted = " or ".join("one text" if form == _TEXT else "a pair" for form in forms)
            raise AmxError(f"Each input of this model is {wanted}, but one holds {len(texts)}")
        if instruction is not None and "{instruction}" not in (self._template or ""):
            raise AmxError("This model takes no instruction: its template has no {instruction}")

    def _tokenize(self, texts: Sequence[str], instruction: str | None) -> list[int]:
        first, *second = map(_valid_unicode, self._fill(self._aliased_template, texts, instruction))
        ids = self._tokenizer.encode(first, pair=second[0] if second else None).ids
        # An opening or closing token stands once, even if template and tokenizer both add it.
        for outer, inner in ((0, 1), (-1, -2)):
            if len(ids) > 1 and self._aliased_ids.get(ids[inner]) == ids[outer]:
                del ids[outer]
        return [self._aliased_ids.get(token, token) for token in ids]

    def _token_starts(self, text: str) -> list[int]:
        encoding = self._tokenizer.encode(_valid_unicode(text), add_special_tokens=False)
        return [start for start, _ in encoding.offsets]

    def _head(self, text: str) -> str:
        """The text, or a start of it that is already too long: the rest is never tokenized."""
        size = _CHARACTERS_PER_TOKEN * self._max_tokens
        while size < len(text) and len(self._token_starts(text[:size])) <= self._max_tokens:
            size *= 2
        return text[:size]

    def _shorten(self, texts: list[str], excess: int) -> list[str]:
        starts = [self._token_starts(text) for text in texts]
        uses = [(self._template or "").count(f"{{{field}}}") for field in self._fields] or [1, 1]
        ends = [len(text) for text in texts]
        while excess > 0:
            longest = max(reversed(range(len(texts))), key=lambda index: len(starts[index]))
            if len(starts[longest]) <= 1:
                raise AmxError(
                    f"The template and instruction leave no room for a text in {self._max_tokens} "
                    "tokens: raise max_tokens"
                )
            ends[longest] = min(starts[longest].pop(), len(texts[longest]) - 1)
            excess -= uses[longest]
        return [text[:end] for text, end in zip(texts, ends, strict=True)]


def _text_fields(template: str, task: str) -> tuple[str, ...]:
    found = set(_PLACEHOLDER.findall(template))
    if task == "classify" and "instruction" in found:
        raise AmxError("A classifier's template cannot hold {instruction}: write it out instead")
    for form in _FORMS[task]:
        if found - {"instruction"} == set(form):
            return form
    wanted = ", or ".join(" and ".join(f"{{{name}}}" for name in form) for form in _FORMS[task])
    held = " and ".join(f"{{{name}}}" for name in sorted(found)) or "no placeholder"
    raise AmxError(f"A template to {task} with must hold {wanted}; this one holds {held}")


def load_tokenizer(file: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise AmxError(f"Cannot read the tokenizer {file}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _alias_special_tokens(
    tokenizer: Tokenizer, template: str
) -> tuple[dict[str, str], dict[int, int]]:
    """Makes special tokens plain text, and gives the template's a spelling that no text holds.

    Returns each such token's alias, and the real id for each alias's id.
    """
    tokenizer.encode_special_tokens = True
    aliases, real_ids = {}, {}
    for real_id, token in tokenizer.get_added_tokens_decoder().items():
        if token.special and token.content in template:
            alias = aliases[token.content] = f"<{secrets.token_hex(16)}>"
            stripping = {"lstrip": token.lstrip, "rstrip": token.rstrip}
            tokenizer.add_tokens([AddedToken(alias, normalized=token.normalized, **stripping)])
            real_ids[cast(int, tokenizer.token_to_id(alias))] = real_id
    return aliases, real_ids


def _replace(text: str, replacements: dict[str, str]) -> str:
    for old in sorted(replacements, key=len, reverse=True):
        text = text.replace(old, replacements[old])
    return text


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise AmxError(f"A text is not valid Unicode: it holds {text[error.start]!a}") from error
    return text
