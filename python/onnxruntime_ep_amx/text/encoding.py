"""Inputs to token ids, as a model's description lays them out.

An input takes one of three layouts. In a template, the texts are cut so that it stays whole. As
messages of a chat template, or else bare in the tokenizer's frame, the ids are cut, as the
checkpoint's own library cuts them.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Description
from onnxruntime_ep_amx.text.chat import Chat, Conversation, is_conversation
from onnxruntime_ep_amx.text.templates import FORMS, Template
from onnxruntime_ep_amx.text.tokenizing import Span, TextTokenizer, load_tokenizer, valid_unicode
from onnxruntime_ep_amx.text.truncation import TextCutter, cut_ids, no_room

Text = str | Conversation
Input = Sequence[Text]  # One text, or a pair.

_INPUTS_AT_ONCE = 1024  # The tokenizer's own results take some 100 bytes a token.
# Clipping a text can change the tokens of its last word. This many more keep that word out.
_CLIPPING_MARGIN = 128


class Encoded(NamedTuple):
    ids: list[int]
    truncated: bool = False
    spells_special: bool = False  # A special token's spelling was read as ordinary characters.
    type_ids: list[int] | None = None  # None where all are zero.
    unpooled: int = 0  # How many tokens at the start are a prompt that pooling leaves out.
    spans: Sequence[Span] = ()  # For a token classifier.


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


class _Layout(NamedTuple):
    """What all the inputs of one call share."""

    template: Template | None
    instruction: str | None
    prompt: str
    unpooled: int


class _Draft(NamedTuple):
    """An input that is laid out, and not yet tokenized."""

    pieces: Sequence[str]  # What the tokenizer gets.
    texts: Sequence[str]  # What went into them, before any clipping.
    spells_special: bool
    marked: bool  # Whether the pieces may hold special tokens.
    messages: Conversation | None = None


class Encoder:
    """Many threads may use one."""

    def __init__(
        self, tokenizer_file: Path, description: Description, *, special_tokens: bool = False
    ) -> None:
        self._special_tokens = special_tokens
        self.tokenizer = TextTokenizer(
            load_tokenizer(tokenizer_file),
            special_tokens=special_tokens,
            never_special=description.split_special_tokens,
        )
        self._follow(description)

    def varied(self, **changes: Any) -> Self:
        """With another description, and the same tokenizer, which is slow to load and large."""
        other = copy.copy(self)
        other._follow(replace(self._description, **changes))
        return other

    def _follow(self, description: Description) -> None:
        if description.max_tokens < 1:
            raise AmxError(f"max_tokens must be at least 1, not {description.max_tokens}")
        self._description = description
        self._max_tokens, self._side = description.max_tokens, description.truncation_side
        self._margin = 0 if description.format_1_truncation else _CLIPPING_MARGIN
        self._chat = Chat(description, self.tokenizer)
        self._cutter = TextCutter(self.tokenizer, self._max_tokens, self._side)
        self._template = None
        forms = FORMS[description.task]
        if description.template is not None:
            self._template = Template(self.tokenizer.mark(description.template), description.task)
            forms = [self._template.fields]
        self._counts = [len(form) for form in forms]
        self.fixed_start()  # Refuses a template that leaves no room for a text.

    def encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Encoded]:
        """Each input as at most `max_tokens` ids. A `TextError` says which one is bad."""
        layout = self._layout(instruction, prompt_name)
        encoded: list[Encoded] = []
        remaining = iter(inputs)
        while some := list(islice(remaining, _INPUTS_AT_ONCE)):
            encoded += self._encode_some(some, layout, first=len(encoded))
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
        return takes_one and self._description.task == "classify"

    def _layout(self, instruction: str | None, prompt_name: str | None) -> _Layout:
        description, template = self._description, self._template
        if not isinstance(instruction, str | None):
            raise AmxError(f"An instruction must be a string, not {type(instruction).__name__}")
        if instruction is not None and prompt_name is not None:
            raise AmxError("Give an instruction or a prompt's name, not both")
        prompt = self._named_prompt(prompt_name)
        if template and template.takes_instruction:
            if instruction is None and self.needs_instruction:
                raise AmxError("This model's template holds {instruction}: give an instruction")
            if instruction is None and description.task == "embed":
                template = None  # An embedder instructs its queries only: documents go in bare.
            instruction = description.default_instruction if instruction is None else instruction
        elif instruction is not None:
            takes_prompt = description.task == "embed" or description.prompts
            if template or not (takes_prompt or description.message_format):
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
            prompt = prompt if description.message_format else self.tokenizer.mark(prompt)
        return _Layout(None, None, prompt, self._unpooled(prompt, instruction))

    def _named_prompt(self, name: str | None) -> str:
        prompts = self._description.prompts
        name = self._description.default_prompt_name if name is None else name
        if name is not None and name not in prompts:
            known = f"only {', '.join(prompts)}" if prompts else "nor any other"
            raise AmxError(f"This model has no prompt named {name!r}, {known}")
        return "" if name is None else prompts[name]

    def _unpooled(self, prompt: str, instruction: str | None) -> int:
        if not prompt:
            return 0
        frame = self.tokenizer.frames[1]
        (ids,) = self.tokenizer.ids([prompt])
        if instruction is not None and frame.size + len(ids) >= self._max_tokens:
            raise no_room(self._max_tokens)
        # sentence-transformers leaves out the opening token too, and a last special one never.
        closed = frame.closing or self.tokenizer.unmark(ids[-1:]) != ids[-1:]
        return 0 if self._description.include_prompt else frame.size + len(ids) - bool(closed)

    def _encode_some(self, inputs: list[Input], layout: _Layout, first: int) -> Iterator[Encoded]:
        drafts: list[_Draft] = []
        index = 0
        try:
            for index in range(len(inputs)):
                drafts.append(self._draft(inputs[index], layout))
            ids = iter(self.tokenizer.ids([piece for draft in drafts for piece in draft.pieces]))
            for index in range(len(drafts)):
                yield self._finish(drafts[index], [next(ids) for _ in drafts[index].pieces], layout)
        except AmxError as error:
            raise TextError(str(error), first + index) from error

    def _draft(self, items: Input, layout: _Layout) -> _Draft:
        if len(items) not in self._counts:
            wanted = " or ".join("one text" if count == 1 else "a pair" for count in self._counts)
            raise AmxError(f"Each input of this model is {wanted}, but one holds {len(items)}")
        spells, conversations = False, 0
        for item in items:
            if isinstance(item, str):
                spells = spells or bool(self.tokenizer.spelling.search(item))
            elif is_conversation(item):
                spells, conversations = spells or self._chat.spells_special(item), conversations + 1
            else:
                kind = type(item).__name__
                raise AmxError(f"A text must be a string or a list of messages, not {kind}")

        if not layout.template and (messages := self._as_messages(items, layout.prompt)):
            formatted = self._chat.render(messages)
            return _Draft([self._clip(formatted)], [formatted], spells, True, messages)
        texts = [item if isinstance(item, str) else self._chat.render(item) for item in items]
        texts[0] = layout.prompt + texts[0]
        marked = bool(layout.template or layout.prompt or conversations or self._special_tokens)
        return _Draft(self._fill([*map(self._clip, texts)], layout), texts, spells, marked)

    def _as_messages(self, items: Input, prompt: str) -> Conversation | None:
        chat = self._chat
        if len(items) == 1 and not isinstance(items[0], str):
            messages = list(items[0])
        elif self._description.message_format:
            roles = ["user"] if len(items) == 1 else ["query", "document"]
            if not all(isinstance(item, str) for item in items):
                raise AmxError("This model lays a pair out as messages: give it two strings")
            messages = [chat.message(r, str(text)) for r, text in zip(roles, items, strict=True)]
        else:
            return None
        return [chat.message("system", prompt), *messages] if prompt else messages

    def _clip(self, text: str) -> str:
        return self.tokenizer.clip(text, self._max_tokens + self._margin, self._side)

    def _fill(self, texts: Sequence[str], layout: _Layout) -> Sequence[str]:
        return [layout.template.fill(texts, layout.instruction)] if layout.template else texts

    def _finish(self, draft: _Draft, ids: list[list[int]], layout: _Layout) -> Encoded:
        if draft.messages:
            return self._finish_messages(draft.messages, ids[0], draft.spells_special)
        frame = self.tokenizer.frames[len(ids)]
        ids = self._unmarked(ids) if draft.marked else ids
        room = self._max_tokens - frame.size
        truncated = sum(map(len, ids)) > room
        if truncated and (layout.template or self._description.format_1_truncation):
            ids = self._cut_texts(draft.texts, layout)
        elif truncated:
            if room < len(ids):
                raise no_room(self._max_tokens)
            if len(ids) == 2 and min(map(len, ids)) > self._max_tokens:
                # Clipped, they no longer tell which is the longer.
                ids = self._unmarked(self.tokenizer.ids([*map(valid_unicode, draft.texts)]))
            ids = cut_ids(ids, room, self._side)
        typed = self._description.token_types and len(ids) == 2
        type_ids = frame.type_ids(ids) if typed else None
        return Encoded(
            frame.around(ids), truncated, draft.spells_special, type_ids, layout.unpooled
        )

    def _finish_messages(self, messages: Conversation, ids: list[int], spells: bool) -> Encoded:
        (kept,) = cut_ids([self.tokenizer.unmark(ids)], self._max_tokens, self._side)
        if self._description.keep_chat_suffix and len(kept) == self._max_tokens:
            suffix = self._chat.suffix(messages)[-len(kept) :]
            kept[len(kept) - len(suffix) :] = suffix
        return Encoded(kept, len(ids) > len(kept), spells)

    def _unmarked(self, ids: list[list[int]]) -> list[list[int]]:
        ids = [self.tokenizer.unmark(each) for each in ids]
        self.tokenizer.frames[len(ids)].remove_from(ids)
        return ids

    def _cut_texts(self, texts: Sequence[str], layout: _Layout) -> list[list[int]]:
        def tokenize(kept: Sequence[str]) -> list[list[int]]:
            return self._unmarked(self.tokenizer.ids([*self._fill(kept, layout)]))

        def measure(kept: Sequence[str]) -> int:
            ids = tokenize(kept)
            return self.tokenizer.frames[len(ids)].size + sum(map(len, ids))

        texts = [self._clip(text) for text in texts]
        if not self._description.format_1_truncation:  # So that clipping cannot show in the result.
            texts = [self._cutter.to_limit(text) for text in texts]
        uses = layout.template.uses if layout.template else [1, 1]
        return tokenize(self._cutter.to_fit(texts, uses, measure))
