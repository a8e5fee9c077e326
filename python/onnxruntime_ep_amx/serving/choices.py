"""A request's replies, as OpenAI words them."""

import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import orjson

from onnxruntime_ep_amx.generation.parts import CallPiece
from onnxruntime_ep_amx.generation.reply import Delta, FinishReason, Token
from onnxruntime_ep_amx.serving.reply_lane import Progress

Json = dict[str, Any]
Columns = dict[str, list[Any]]  # Log-probabilities. Those of a whole reply are its pieces', joined.

_FINISH_REASONS: dict[FinishReason | None, str | None] = {
    None: None,
    "end": "stop",
    "stop": "stop",
    "max_new_tokens": "length",
    "context": "length",
}


class Choices(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # What a whole reply is called, and what a chunk is.

    def __init__(self, *, is_streamed: bool, has_logprobs: bool) -> None:
        self._is_streamed, self._has_logprobs = is_streamed, has_logprobs
        self._begun: set[int] = set()
        self.tokens = 0

    def chunk(self, progress: Progress) -> Json:
        choice, delta, new_tokens = progress
        is_first = choice not in self._begun
        self._begun.add(choice)
        self.tokens += new_tokens
        has_called = delta.finish_reason == "end" and delta.reply.parts.calls
        return {
            "index": choice,
            **self._content(choice, delta, is_first=is_first),
            "logprobs": self._columns(choice, delta.tokens) if self._has_logprobs else None,
            "finish_reason": "tool_calls" if has_called else _FINISH_REASONS[delta.finish_reason],
        }

    async def whole(
        self, all_progress: AsyncIterator[Progress], reserve_bytes: Callable[[int], None]
    ) -> list[Json]:
        """Log-probabilities wait as JSON, which is a seventh of the size of their objects."""
        finished: dict[int, Json] = {}
        waiting: dict[int, dict[str, bytearray]] = defaultdict(lambda: defaultdict(bytearray))
        async for progress in all_progress:
            chunk, choice = self.chunk(progress), progress.choice
            for name, column in (chunk["logprobs"] or {}).items():
                items = b"".join(orjson.dumps(item) + b"," for item in column)
                reserve_bytes(2 * len(items))  # The reply's body is a copy.
                waiting[choice][name] += items
            if progress.delta.finish_reason:
                content = self._content(choice, progress.delta.reply.whole(), is_first=True)
                logprobs = {name: _json_list(its) for name, its in waiting.pop(choice, {}).items()}
                finished[choice] = chunk | content | {"logprobs": logprobs or None}
        return [finished[choice] for choice in sorted(finished)]

    @abstractmethod
    def _content(self, choice: int, delta: Delta, *, is_first: bool) -> Json: ...

    @abstractmethod
    def _columns(self, choice: int, tokens: list[Token]) -> Columns:
        """For the choice's next tokens."""


class ChatChoices(Choices):
    ID_PREFIX, OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _content(self, choice: int, delta: Delta, *, is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = (delta.text or None) if delta.calls else delta.text
        if delta.thinking:
            message["reasoning_content"] = delta.thinking
        if delta.calls:
            message["tool_calls"] = [*map(self._call, delta.calls)]
        return {"delta" if self._is_streamed else "message": message}

    def _call(self, piece: CallPiece) -> Json:
        index = {"index": piece.number} if self._is_streamed else {}
        if piece.name is None:
            return index | {"function": {"arguments": piece.arguments}}
        function = {"name": piece.name, "arguments": piece.arguments}
        return index | {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}

    def _columns(self, choice: int, tokens: list[Token]) -> Columns:
        def scored(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}

        return {"content": [scored(it) | {"top_logprobs": [*map(scored, it.top)]} for it in tokens]}


class CompletionChoices(Choices):
    ID_PREFIX, OBJECTS = "cmpl", ("text_completion", "text_completion")

    def __init__(self, prompts: Sequence[str], *, echoes: bool, **options: bool) -> None:
        """`prompts` has one for each choice."""
        super().__init__(**options)
        self._prompts, self._echoes = prompts, echoes
        self._offsets = [*map(len, prompts)]  # Of each choice's next token.

    def _content(self, choice: int, delta: Delta, *, is_first: bool) -> Json:
        echo = self._prompts[choice] if is_first and self._echoes else ""
        return {"text": echo + delta.text}

    def _columns(self, choice: int, tokens: list[Token]) -> Columns:
        texts = [token.text for token in tokens]
        *offsets, self._offsets[choice] = accumulate(map(len, texts), initial=self._offsets[choice])
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [*map(_by_text, tokens)],
            "text_offset": offsets,
        }


def _json_list(items: bytearray) -> orjson.Fragment:
    """Each item ends in a comma."""
    return orjson.Fragment(b"[%s]" % memoryview(items)[:-1])


def _by_text(token: Token) -> dict[str, float]:
    """The most likely, and the one chosen. Of parts of characters, which look alike, the best."""
    best: dict[str, float] = {}
    for each in [*token.top, token]:
        best.setdefault(each.text, each.logprob)
    return best
