"""What a chat template knows of tools and of thinking, and conversations laid out with both."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from pydantic_core import from_json

from onnxruntime_ep_amx.generation.tools import CallFormat, Tools
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.chat import Chat, Conversation, Message, check_message
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer

_PROBE_TOOL = {
    "name": "probe",
    "description": "Shows whether tools are laid out.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "a"}}},
}
_PROBE_CALL = {"type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
_QUESTION = {"role": "user", "content": "a"}


class TemplateInputs(NamedTuple):
    """What a template is given beside the messages."""

    tools: Tools | None = None
    variables: Mapping[str, Any] = {}


class ThinkingTokens(NamedTuple):
    opening: int
    closing: int


class ChatLayout:
    def __init__(self, manifest: Manifest, tokenizer: TextTokenizer) -> None:
        self._chat, self._tokenizer = Chat(manifest, tokenizer), tokenizer
        self.spells_special = self._chat.spells_special
        self._template = manifest.chat_template or ""

    def pieces(self, messages: Conversation, inputs: TemplateInputs) -> list[str]:
        """The formatted text, in pieces that are to be tokenized apart."""
        tools, variables = inputs
        if taken := variables.keys() & {"messages", "tools"}:
            raise AmxError(f"{min(taken)} is an argument of its own, and no template variable")
        messages = [*map(self._for_template, messages)]
        if tools and self._shows_tools:
            variables = {**variables, "tools": tools.declared}
        elif tools:
            messages = _with_tools_as_text(messages, tools)
        return self._chat.render_apart(messages, variables)

    @cached_property
    def thinking(self) -> ThinkingTokens | None:
        opening, closing = map(self._token, ("<think>", "</think>"))
        if opening is None or closing is None or "think>" not in self._template:
            return None
        return ThinkingTokens(opening, closing)

    @cached_property
    def call_format(self) -> CallFormat | None:
        """Qwen's or Llama's, as the template writes an earlier call. None for any other."""
        if not self._shows_tools:
            return None
        call = {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]}
        written = self._probe([_QUESTION, call])
        qwen = CallFormat("arguments", self._token("<tool_call>"), self._token("</tool_call>"))
        if None not in qwen and f'{qwen.head("probe")}{{"a": 1}}{qwen.tail}' in written:
            return qwen
        llama = CallFormat("parameters", self._token("<|python_tag|>"))
        return llama if f'{llama.head("probe")}{{"a": 1}}{llama.tail}' in written else None

    @property
    def markup_tokens(self) -> set[int]:
        """Those that divide a reply into its parts."""
        calls = self.call_format or CallFormat()
        return {id for id in (*(self.thinking or ()), *calls[1:]) if id is not None}

    @cached_property
    def _shows_tools(self) -> bool:
        return str(_PROBE_TOOL["description"]) in self._probe([_QUESTION])

    def _probe(self, messages: Conversation) -> str:
        with suppress(AmxError):
            tools = [{"type": "function", "function": _PROBE_TOOL}]
            return "".join(self._chat.render_apart(messages, {"tools": tools}))
        return ""

    def _token(self, spelling: str) -> int | None:
        tokenizer = self._tokenizer
        ids = tokenizer.unmark(tokenizer.ids([tokenizer.mark(spelling)])[0])
        return ids[-1] if ids and tokenizer.token(ids[-1]) == spelling else None

    def _for_template(self, message: Message) -> Message:
        """Templates want arguments as objects, no empty list of calls, and thinking apart."""
        check_message(message)
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list | tuple):
                raise AmxError("A message's tool_calls must be a list")
            plain["content"] = message.get("content") or ""
            plain["tool_calls"] = [*map(_with_parsed_arguments, calls)]
        content = plain["content"]
        if self.thinking and message["role"] == "assistant" and isinstance(content, str):
            thought, closing, answer = content.partition("</think>")
            if closing:
                plain["reasoning_content"] = thought.removeprefix("<think>").strip("\n")
                plain["content"] = answer.lstrip("\n")
        return plain


def _with_parsed_arguments(call: object) -> object:
    match call:
        case {"function": {"arguments": str(text)} as function, **others}:
            with suppress(ValueError):
                return others | {"function": {**function, "arguments": from_json(text or "{}")}}
    return call


def _with_tools_as_text(messages: Conversation, tools: Tools) -> Conversation:
    """A template that knows no tools would leave out them and their calls, or refuse a result."""

    def as_text(message: Message) -> Message:
        calls = [
            _json(call.get("function", call) if isinstance(call, Mapping) else call)
            for call in message.get("tool_calls", ())
        ]
        role = "user" if message["role"] == "tool" else message["role"]
        return {"role": role, "content": "\n".join(filter(None, [_text(message), *calls]))}

    first, *others = map(as_text, messages)
    listed = "\n".join(_json(tool["function"]) for tool in tools.declared)
    preface = f"You can call these functions, by answering in JSON:\n{listed}\n\n"
    return [{**first, "content": preface + first["content"]}, *others]


def _text(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
