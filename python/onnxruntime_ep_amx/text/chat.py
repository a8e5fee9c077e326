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
# Stands within markup that a message spells. The text is tokenized in two pieces there.
_BREAK = f"8{secrets.randbelow(10**30):030}"
_TAG = re.compile(r"</?\w+>")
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
        return self._format(messages, {}, self._escape_special)

    def render_apart(self, messages: Conversation, variables: Mapping[str, Any]) -> list[str]:
        """In pieces, so that none holds a tag such as <tool_call> unless the template wrote it.

        Such tags are often tokens without being special, and templates search messages for them.
        """

        def escape(text: str) -> str:
            return self._escape_special(_TAG.sub(broken, text))

        def broken(tag: re.Match[str]) -> str:
            return f"{tag[0][:-1]}{_BREAK}>" if tag[0] in self._markup else tag[0]

        return self._format(messages, variables, escape).split(_BREAK)

    def _format(
        self, messages: Conversation, variables: Mapping[str, Any], escape: Callable[[str], str]
    ) -> str:
        for message in messages:
            check_message(message)
        strings = _strings([messages, variables])
        spelled = chain.from_iterable(map(self._tokenizer.spelling.finditer, strings))
        if next(islice(spelled, _MOST_SPELLINGS, None), None):
            raise AmxError(f"A conversation may spell at most {_MOST_SPELLINGS:,} special tokens")
        render = self._render
        given = [{key: item for key, item in each.items() if item is not None} for each in messages]
        try:
            escaped = _with_strings({**variables, "messages": given}, escape)
            formatted = render(self._manifest.chat_variables | escaped)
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

    @cached_property
    def _markup(self) -> set[str]:
        """Each opening and closing tag that the template has either of."""
        tags = _TAG.findall(
            "" if self._tokenizer.reads_special else self._manifest.chat_template or ""
        )
        both = {f"<{slash}{tag.lstrip('</')}" for tag in tags for slash in ("", "/")}
        return both.difference(self._tokenizer.spellings)

    def _escape_special(self, value: str) -> str:
        text = self._tokenizer.spelling.sub(lambda match: _escape_last(match[0]), value)
        # The next string could complete a special token that this one begins.
        return _escape_last(text) if text.endswith(self._beginnings) else text


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_with_strings(k, change): _with_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _escape_last(text: str) -> str:
    return f"{text[:-1]}{_ESCAPE}{ord(text[-1]):07}"


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def check_message(message: object) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise AmxError('Each message of a conversation must be {"role": ..., "content": ...}')
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": content}]
    is_text = all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in parts)
    if not is_text and not (content is None and message.get("tool_calls")):
        raise AmxError(f"The content of a message must be text, and the {message['role']}'s is not")
