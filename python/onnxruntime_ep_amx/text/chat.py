"""Conversations, laid out by a checkpoint's chat template."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, TypeGuard

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.tokenizing import CUT_WORD_TOKENS, TextTokenizer

Message = Mapping[str, Any]
Conversation = Sequence[Message]

# Stands around the number of a character that is hidden from the search for special tokens. It is
# all digits, which no filter of a template changes.
_ESCAPE = f"9{secrets.randbelow(10**30):030}"
_ESCAPED = re.compile(rf"{_ESCAPE}(\d{{7}})")
_MOST_SPELLINGS = 100_000  # Each takes some 500 bytes while it is hidden.


def is_conversation(item: object) -> TypeGuard[Conversation]:
    return isinstance(item, list | tuple) and bool(item) and isinstance(item[0], Mapping)


class Chat:
    def __init__(self, manifest: Manifest, tokenizer: TextTokenizer) -> None:
        self._manifest, self._tokenizer = manifest, tokenizer

    def message(self, role: str, text: str) -> Message:
        structured = self._manifest.message_format == "structured"
        return {"role": role, "content": [{"type": "text", "text": text}] if structured else text}

    def render(self, messages: Conversation) -> str:
        """The formatted text. Only the special tokens that the template wrote are marked."""
        for message in messages:
            _check(message)
        spelled = chain.from_iterable(map(self._tokenizer.spelling.finditer, _strings(messages)))
        if next(islice(spelled, _MOST_SPELLINGS, None), None):
            raise AmxError(f"A conversation may spell at most {_MOST_SPELLINGS:,} special tokens")
        render = self._render
        given = [{key: item for key, item in each.items() if item is not None} for each in messages]
        try:
            formatted = render(messages=self._escape(given), **self._manifest.chat_variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise AmxError(f"The chat template refuses this conversation: {error}") from error
        return _ESCAPED.sub(lambda match: chr(int(match[1])), self._tokenizer.mark(formatted))

    def spells_special(self, messages: Conversation) -> bool:
        return any(map(self._tokenizer.spelling.search, _strings(messages)))

    def suffix(self, messages: Conversation) -> list[int]:
        """The ids that end this conversation whatever it says, as sentence-transformers finds them.

        It fills the messages in two ways, and so must we, with the same two texts.
        """
        emptied = (
            [
                each if each["role"] == "system" else {**each, **self.message(each["role"], filler)}
                for each in messages
            ]
            for filler in ("0", "1 2 3 4")
        )
        most = self._manifest.max_tokens + CUT_WORD_TOKENS
        endings = [self._tokenizer.clip(self.render(each), most, "left") for each in emptied]
        one, other = self._tokenizer.ids(endings)
        pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
        common = next((count for count, (a, b) in pairs if a != b), 0)
        return self._tokenizer.unmark(one[len(one) - common :])

    @cached_property
    def _render(self) -> Callable[..., str]:
        if self._manifest.chat_template is None:
            raise AmxError(
                "This model takes no conversation: its checkpoint has no chat template, or it was "
                "exported by an earlier release"
            )
        from onnxruntime_ep_amx.text.jinja import compile_chat_template  # Few callers need Jinja.

        return compile_chat_template(self._manifest.chat_template)

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        spellings = self._tokenizer.spellings
        return tuple({each[:end] for each in spellings for end in range(1, len(each))})

    def _escape(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._tokenizer.spelling.sub(lambda match: _escape_last(match[0]), value)
        # The next string could complete a special token that this one begins.
        return _escape_last(text) if text.endswith(self._beginnings) else text


def _escape_last(text: str) -> str:
    return f"{text[:-1]}{_ESCAPE}{ord(text[-1]):07}"


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _check(message: object) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise AmxError('Each message of a conversation must be {"role": ..., "content": ...}')
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    is_text = all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts)
    if not is_text and not (content is None and message.get("tool_calls")):
        raise AmxError(f"The content of a message must be text, and the {message['role']}'s is not")
