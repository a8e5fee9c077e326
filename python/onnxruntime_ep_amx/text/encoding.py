"""Inputs to token ids, as a model's manifest lays them out.

An input takes one of three layouts. In a template, the texts are cut so that it stays whole. As
messages of a chat template, or else bare in the tokenizer's frame, the ids are cut, as the
checkpoint's own library cuts them.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.text.chat import Chat, Conversation, is_conversation
from onnxruntime_ep_amx.text.long_texts import TokenCount
from onnxruntime_ep_amx.text.templates import Template
from onnxruntime_ep_amx.text.tokenizing import (
    CUT_WORD_TOKENS,
    TextTokenizer,
    load_tokenizer,
    valid_unicode,
)
from onnxruntime_ep_amx.text.truncation import TextCutter, cut_ids, no_room

Text = str | Conversation
Input = Sequence[Text]  # One text, or a pair.

_INPUTS_AT_ONCE = 1024  # Their ids are held uncut.


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool = False
    spells_special: bool = False  # A special token's spelling was read as ordinary characters.
    type_ids: list[int] | None = None  # None where all are zero.
    unpooled: int = 0  # How many tokens at the start are a prompt that pooling leaves out.
    text: str = ""  # For a task that tokenizes it later, window by window.
    pixels: NDArray[np.uint8] | None = None  # Of an image, whose ids only count its tokens.
    is_chat: bool = False  # For a language model: a reply answers it, and does not continue it.
    error: str = ""  # Why it can have no result, for a task that goes on with the others.
    unattended: int = 0  # How many tokens at the end are seen by none, though they have outputs.
    related: Iterable["Encoded"] = ()  # Other rows that its result needs.


class TextError(AmxError):
    """One input is at fault, and the others can be encoded without it."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def special_tokens_warning(count: int, total: int) -> str:
    return (
        f"{count:,} of {total:,} texts spell a special token, which was read as ordinary "
        "characters. If you applied a chat template yourself, pass the conversations instead, or "
        "set special_tokens (--special-tokens)"
    )


def open_tokenizer(file: Path, manifest: Manifest, *, special_tokens: bool) -> TextTokenizer:
    never = manifest.split_special_tokens
    return TextTokenizer(load_tokenizer(file), special_tokens=special_tokens, never_special=never)


class _Layout(NamedTuple):
    """What all the inputs of one call share."""

    template: Template | None
    instruction: str | None
    prompt: str
    unpooled: int


@dataclass(eq=False, slots=True)
class _Text:
    """A text, and what has been found out about it."""

    whole: str
    clipped: str  # All that can reach the model, and a margin.
    spells_special: bool = False
    ids: list[int] | None = None  # Those of the clipped text.
    count: TokenCount | None = None  # That of the whole.


@dataclass
class LastQuery:
    """The first text of the last pair, which so is read once for all its documents."""

    given: Text | None = None
    text: _Text | None = None


class _LaidOut(NamedTuple):
    """An input that is laid out, and not yet tokenized."""

    pieces: Sequence[_Text]  # What the tokenizer gets.
    texts: Sequence[_Text]  # What went into them.
    spells_special: bool
    marked: bool  # Whether the pieces may hold special tokens.
    messages: Conversation | None = None


class Encoder:
    """Many threads may use one."""

    def __init__(
        self, tokenizer: TextTokenizer | Path, manifest: Manifest, *, special_tokens: bool = False
    ) -> None:
        """`special_tokens` is for a tokenizer that is given as its file."""
        if isinstance(tokenizer, Path):
            tokenizer = open_tokenizer(tokenizer, manifest, special_tokens=special_tokens)
        self.tokenizer = tokenizer
        self._follow(manifest)

    def varied(self, **changes: Any) -> Self:
        """With another manifest, and the same tokenizer, which is slow to load and large."""
        other = copy.copy(self)
        other._follow(replace(self._manifest, **changes))
        return other

    def _follow(self, manifest: Manifest) -> None:
        if manifest.max_tokens < 1:
            raise AmxError(f"max_tokens must be at least 1, not {manifest.max_tokens}")
        self._manifest = manifest
        self._max_tokens, self._side = manifest.max_tokens, manifest.truncation_side
        self._chat = Chat(manifest, self.tokenizer)
        self._cutter = TextCutter(self.tokenizer, self._max_tokens, self._side)
        self._template = None
        entry = TASKS[manifest.task]
        forms, self._instruction_use = entry.forms, entry.instruction
        if manifest.template is not None:
            self._template = Template(self.tokenizer.mark(manifest.template), manifest.task)
            forms = (self._template.fields,)
        self._counts = [len(form) for form in forms]
        self.fixed_start()  # Refuses a template that leaves no room for a text.

    def encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None = None,
        prompt_name: str | None = None,
        query: LastQuery | None = None,
    ) -> list[Encoded]:
        """Each input as at most `max_tokens` ids. A `TextError` says which one is bad.

        Calls that differ only in their inputs may share a `query`.
        """
        layout, query = self._layout(instruction, prompt_name), query or LastQuery()
        encoded: list[Encoded] = []
        remaining = iter(inputs)
        while some := list(islice(remaining, _INPUTS_AT_ONCE)):
            encoded += self._encode_some(some, layout, query, first=len(encoded))
        return encoded

    def fixed_start(self) -> list[int]:
        """The ids that every input starts with, unless the caller chooses another instruction."""
        one, other = (
            self.encode([[probe] * self._counts[0]], probe if self.needs_instruction else None)[0]
            for probe in ("a", ".")
        )
        pairs = zip(one.ids, other.ids, strict=False)
        return [id for id, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    @property
    def needs_instruction(self) -> bool:
        takes_one = self._template is not None and self._template.takes_instruction
        return takes_one and self._instruction_use == "required"

    @property
    def repeats_query(self) -> bool:
        """Whether a query is laid out in one string with each document, and read again there."""
        return bool(self._template or self._manifest.message_format)

    def _layout(self, instruction: str | None, prompt_name: str | None) -> _Layout:
        manifest, template = self._manifest, self._template
        if not isinstance(instruction, str | None):
            raise AmxError(f"An instruction must be a string, not {type(instruction).__name__}")
        if instruction is not None and prompt_name is not None:
            raise AmxError("Give an instruction or a prompt's name, not both")
        prompt = self._named_prompt(prompt_name)
        if template and template.takes_instruction:
            if instruction is None and self.needs_instruction:
                raise AmxError("This model's template holds {instruction}: give an instruction")
            if instruction is None and self._instruction_use == "prompt":
                template = None  # It instructs its queries only: documents go in bare.
            instruction = manifest.default_instruction if instruction is None else instruction
        elif instruction is not None:
            takes_prompt = self._instruction_use == "prompt" or manifest.prompts
            if template or not (takes_prompt or manifest.message_format):
                raise AmxError("This model takes no instruction: its template has no {instruction}")
            prompt = valid_unicode(instruction)
        if template:
            if prompt_name is not None:
                raise AmxError(
                    "This model was exported with a template, which replaces its prompts"
                )
            limit = self._max_tokens
            instruction = instruction and self.tokenizer.clip(instruction, limit, "right")
            return _Layout(template, instruction, prompt="", unpooled=0)
        if instruction is None:  # The checkpoint's own prompt may spell special tokens.
            prompt = prompt if manifest.message_format else self.tokenizer.mark(prompt)
        return _Layout(None, None, prompt, self._unpooled(prompt, instruction))

    def _named_prompt(self, name: str | None) -> str:
        prompts = self._manifest.prompts
        name = self._manifest.default_prompt_name if name is None else name
        if name is not None and name not in prompts:
            known = f"only {', '.join(prompts)}" if prompts else "nor any other"
            raise AmxError(f"This model has no prompt named {name!r}, {known}")
        return "" if name is None else prompts[name]

    def _unpooled(self, prompt: str, instruction: str | None) -> int:
        if not prompt:
            return 0
        frame = self.tokenizer.frames[1]
        (ids,) = self.tokenizer.ids([self._clip(prompt)])
        if instruction is not None and frame.size + len(ids) >= self._max_tokens:
            raise no_room(self._max_tokens)
        # sentence-transformers leaves out the opening token too, and a last special one never.
        closed = frame.closing or self.tokenizer.unmark(ids[-1:]) != ids[-1:]
        return 0 if self._manifest.include_prompt else frame.size + len(ids) - bool(closed)

    def _encode_some(
        self, inputs: list[Input], layout: _Layout, query: LastQuery, first: int
    ) -> Iterator[Encoded]:
        laid_out: list[_LaidOut] = []
        index = 0
        try:
            for index in range(len(inputs)):
                laid_out.append(self._lay_out(inputs[index], layout, query))
            new = dict.fromkeys(it for input in laid_out for it in input.pieces if it.ids is None)
            for piece, ids in zip(new, self.tokenizer.ids([it.clipped for it in new]), strict=True):
                piece.ids = ids
            for index in range(len(laid_out)):
                yield self._finish(laid_out[index], layout)
        except AmxError as error:
            raise TextError(str(error), first + index) from error

    def _lay_out(self, items: Input, layout: _Layout, query: LastQuery) -> _LaidOut:
        if len(items) not in self._counts:
            wanted = " or ".join("one text" if count == 1 else "a pair" for count in self._counts)
            raise AmxError(f"Each input of this model is {wanted}, but one holds {len(items)}")
        conversations = 0
        for item in items:
            if is_conversation(item):
                conversations += 1
            elif not isinstance(item, str):
                kind = type(item).__name__
                raise AmxError(f"A text must be a string or a list of messages, not {kind}")
        is_chat = self._manifest.message_format or conversations == len(items) == 1
        if is_chat and not layout.template:
            return self._lay_out_messages(items, layout.prompt, query)

        texts = self._texts(items, layout.prompt, query)
        pieces = texts
        if layout.template:
            filled = layout.template.fill([text.clipped for text in texts], layout.instruction)
            pieces = [_Text(filled, filled)]
        marked = bool(
            layout.template or layout.prompt or conversations or self.tokenizer.reads_special
        )
        return _LaidOut(pieces, texts, any(text.spells_special for text in texts), marked)

    def _lay_out_messages(self, items: Input, prompt: str, query: LastQuery) -> _LaidOut:
        chat = self._chat
        if len(items) == 1:
            (item,) = items
            messages = [chat.message("user", item)] if isinstance(item, str) else list(item)
        elif all(isinstance(item, str) for item in items):
            texts = zip(("query", "document"), self._texts(items, "", query), strict=True)
            messages = [chat.message(role, text.clipped) for role, text in texts]
        else:
            raise AmxError("This model lays a pair out as messages: give it two strings")
        spells = chat.spells_special(messages)
        messages = [chat.message("system", prompt), *messages] if prompt else messages
        formatted = chat.render(messages)
        return _LaidOut([_Text(formatted, self._clip(formatted))], [], spells, True, messages)

    def _texts(self, items: Input, prompt: str, query: LastQuery) -> list[_Text]:
        if len(items) == 1:
            return [self._text(items[0], prompt)]
        if query.text is None or query.given != items[0]:
            query.given, query.text = items[0], self._text(items[0], prompt)
        return [query.text, self._text(items[1], "")]

    def _text(self, item: Text, prompt: str) -> _Text:
        if not isinstance(item, str):
            whole = prompt + self._chat.render(item)
            return _Text(whole, self._clip(whole), self._chat.spells_special(item))
        clipped = self._clip(whole := prompt + item)
        read = item[: len(clipped)] if self._side == "right" else item[-len(clipped) :]
        return _Text(whole, clipped, bool(self.tokenizer.spelling.search(read)))

    def _clip(self, text: str) -> str:
        return self.tokenizer.clip(text, self._max_tokens + CUT_WORD_TOKENS, self._side)

    def _finish(self, input: _LaidOut, layout: _Layout) -> Encoded:
        ids = [piece.ids or [] for piece in input.pieces]
        if input.messages:
            return self._finish_messages(input.messages, ids[0], input.spells_special)
        frame = self.tokenizer.frames[len(ids)]
        ids = self._unmarked(ids) if input.marked else ids
        room = self._max_tokens - frame.size
        truncated = sum(map(len, ids)) > room
        if truncated and layout.template:
            ids = self._cut_texts(input.texts, layout.template, layout.instruction)
        elif truncated:
            if room < len(ids):
                raise no_room(self._max_tokens)
            is_longer = len(ids) == 2 and self._first_is_longer(input.texts, ids, room)
            ids = cut_ids(ids, room, self._side, first_is_longer=is_longer)
        typed = self._manifest.token_types and len(ids) == 2
        type_ids = frame.type_ids(ids) if typed else None
        return Encoded(
            frame.around(ids), truncated, input.spells_special, type_ids, layout.unpooled
        )

    def _first_is_longer(self, pair: Sequence[_Text], ids: list[list[int]], room: int) -> bool:
        """Clipped texts no longer tell, and it decides which keeps the odd token."""
        is_clipped = any(len(text.clipped) < len(text.whole) for text in pair)
        if not (room % 2 and is_clipped and min(map(len, ids)) > self._max_tokens):
            return len(ids[0]) > len(ids[1])
        first, second = map(self._count, pair)
        return first > second

    def _count(self, text: _Text) -> TokenCount:
        text.count = text.count or TokenCount(self.tokenizer.stretches(text.whole))
        return text.count

    def _finish_messages(self, messages: Conversation, ids: list[int], spells: bool) -> Encoded:
        (kept,) = cut_ids([self.tokenizer.unmark(ids)], self._max_tokens, self._side)
        if self._manifest.keep_chat_suffix and len(kept) == self._max_tokens:
            suffix = self._chat.suffix(messages)[-len(kept) :]
            kept[len(kept) - len(suffix) :] = suffix
        return Encoded(kept, len(ids) > len(kept), spells)

    def _unmarked(self, ids: list[list[int]]) -> list[list[int]]:
        ids = [self.tokenizer.unmark(each) for each in ids]
        self.tokenizer.frames[len(ids)].remove_from(ids)
        return ids

    def _cut_texts(
        self, texts: Sequence[_Text], template: Template, instruction: str | None
    ) -> list[list[int]]:
        def tokenize(kept: Sequence[str]) -> list[list[int]]:
            return self._unmarked(self.tokenizer.ids([template.fill(kept, instruction)]))

        def measure(kept: Sequence[str]) -> int:
            return self.tokenizer.frames[1].size + len(tokenize(kept)[0])

        # So that clipping cannot show in the result.
        limited = [self._cutter.to_limit(text.clipped) for text in texts]
        return tokenize(self._cutter.to_fit(limited, template.uses, measure))
