"""OpenAI's chat completions and its older completions of a text, streamed or not."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, cast

from pydantic import Field, PositiveInt

from onnxruntime_ep_amx.generation.options import MOST_TOP_LOGPROBS, Options
from onnxruntime_ep_amx.generation.reply import FinishReason, Token
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.serving.bodies import Fields
from onnxruntime_ep_amx.serving.endpoint import Route
from onnxruntime_ep_amx.serving.events import EventStream
from onnxruntime_ep_amx.serving.limits import MAX_STOP_CHARACTERS
from onnxruntime_ep_amx.serving.reply_lane import Progress, Prompt
from onnxruntime_ep_amx.serving.routes.openai import error_body
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.text.encoding import Text

Json = dict[str, Any]
Columns = dict[str, list[Any]]  # Log-probabilities. Those of a whole reply are its pieces', joined.

_FINISH_REASONS: dict[FinishReason | None, str | None] = {
    None: None,
    "end": "stop",
    "stop": "stop",
    "max_new_tokens": "length",
    "context": "length",
}
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}


class _StreamOptions(Fields):
    NEUTRAL: ClassVar = {"include_obfuscation": False}
    include_usage: bool = False


class _Request(Fields, ABC):
    """What the two routes share. The defaults are OpenAI's, not Generator's."""

    ID_PREFIX: ClassVar[str]
    OBJECTS: ClassVar[tuple[str, str]]  # What a whole reply is called, and what a chunk is.

    model: str | None = None
    n: PositiveInt = 1
    temperature: float = 1
    top_p: float = 1
    seed: int | None = None
    stop: Any = None
    stream: bool = False
    stream_options: Json = Field(default_factory=dict)
    user: str | None = None  # For the provider's records, and we keep none.

    @abstractmethod
    def prompts(self) -> Sequence[Text]: ...

    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def columns(self, choice: int, tokens: list[Token], written: int) -> Columns:
        """`written` counts the characters of the choice's earlier tokens."""

    @abstractmethod
    def content(self, text: str, *, is_first: bool) -> Json: ...

    def _options(self, max_tokens: int | None, top_logprobs: int | None) -> Options:
        stop = self.stop or None
        options = Options(max_tokens, self.temperature, self.top_p, self.seed, stop, top_logprobs)
        if sum(map(len, options.stop_strings)) > MAX_STOP_CHARACTERS:
            raise AmxError(f"stop has more than {MAX_STOP_CHARACTERS} characters in all")
        return options


class _Chat(_Request):
    ID_PREFIX, OBJECTS = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    NEUTRAL: ClassVar = _NO_PENALTIES | {
        "modalities": ["text"],
        "response_format": {"type": "text"},
        "store": False,
        "tool_choice": "none",
        "tools": [],
    }
    messages: list[Json] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None  # Its older name.
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)

    def prompts(self) -> Sequence[Text]:
        return [[*map(_plain_message, self.messages)]]

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise AmxError("top_logprobs needs logprobs to be true")
        most = self.max_completion_tokens or self.max_tokens
        return self._options(most, self.top_logprobs if self.logprobs else None)

    def columns(self, choice: int, tokens: list[Token], written: int) -> Columns:
        def scored(token: Token) -> Json:
            return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}

        return {"content": [scored(it) | {"top_logprobs": [*map(scored, it.top)]} for it in tokens]}

    def content(self, text: str, *, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if self.stream else "message": message}


class _Completion(_Request):
    ID_PREFIX, OBJECTS = "cmpl", ("text_completion", "text_completion")
    NEUTRAL: ClassVar = _NO_PENALTIES | {"best_of": 1, "echo": False, "suffix": ""}
    prompt: Any
    max_tokens: PositiveInt = 16
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)

    def prompts(self) -> list[str]:
        return self.prompt if isinstance(self.prompt, list) else [self.prompt]

    def options(self) -> Options:
        if not all(isinstance(each, str) for each in self.prompts()):
            raise AmxError("prompt must be a string or a list of them: token ids are not supported")
        return self._options(self.max_tokens, self.logprobs)

    def columns(self, choice: int, tokens: list[Token], written: int) -> Columns:
        start, texts = len(self.prompts()[choice // self.n]) + written, [it.text for it in tokens]
        return {
            "tokens": texts,
            "token_logprobs": [it.logprob for it in tokens],
            "top_logprobs": [*map(_by_text, tokens)],
            "text_offset": [start + sum(map(len, texts[:end])) for end in range(len(texts))],
        }

    def content(self, text: str, *, is_first: bool) -> Json:
        return {"text": text}


class _Choices:
    """A request's replies, as OpenAI words them."""

    def __init__(self, request: _Request, *, has_logprobs: bool) -> None:
        self._request, self._has_logprobs = request, has_logprobs
        self._written: dict[int, int] = {}
        self.tokens = 0

    def chunk(self, progress: Progress) -> Json:
        choice, delta, new_tokens = progress
        is_first, written = choice not in self._written, self._written.get(choice, 0)
        self._written[choice] = written + sum(len(token.text) for token in delta.tokens)
        self.tokens += new_tokens
        columns = self._request.columns(choice, delta.tokens, written)
        return {
            "index": choice,
            **self._request.content(delta.text, is_first=is_first),
            "logprobs": columns if self._has_logprobs else None,
            "finish_reason": _FINISH_REASONS[delta.finish_reason],
        }

    async def whole(self, all_progress: AsyncIterator[Progress]) -> list[Json]:
        finished: dict[int, Json] = {}
        logprobs: dict[int, Columns] = defaultdict(lambda: defaultdict(list))
        async for progress in all_progress:
            chunk, choice, reply = self.chunk(progress), progress.choice, progress.delta.reply
            for name, column in (chunk["logprobs"] or {}).items():
                logprobs[choice][name] += column
            if progress.delta.finish_reason:
                content = self._request.content(reply.text, is_first=True)
                finished[choice] = chunk | content | {"logprobs": logprobs.get(choice)}
        return [finished[choice] for choice in sorted(finished)]


async def chat(call: Call) -> object:
    return await _answer(call, _Chat.parse(call.body))


async def complete(call: Call) -> object:
    return await _answer(call, _Completion.parse(call.body))


async def _answer(call: Call, request: _Request) -> object:
    served = call.model(request.model, ["generate"])
    options, texts = request.options(), request.prompts()
    includes_usage = _StreamOptions.parse(request.stream_options).include_usage
    call.expect(len(texts) * request.n)
    model = cast(LanguageModel, served.model)
    rows = await call.encode(
        [[text] for text in texts], lambda some: [model.prompt(text) for (text,) in some]
    )
    prompt_tokens = call.tokens
    call.reserve(prompt_tokens * (request.n - 1))
    seeds = [None if options.seed is None else options.seed + n for n in range(request.n)]
    prompts = [Prompt(row.ids, replace(options, seed=seed)) for row in rows for seed in seeds]
    all_progress = call.generate(served, prompts)

    choices = _Choices(request, has_logprobs=options.top_logprobs is not None)
    head = {
        "id": f"{request.ID_PREFIX}-{uuid.uuid4().hex}",
        "object": request.OBJECTS[request.stream],
        "created": int(time.time()),
        "model": served.name,
    }

    def usage() -> Json:
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": choices.tokens}
        return {"usage": counts | {"total_tokens": sum(counts.values())}}

    if not request.stream:
        return head | {"choices": await choices.whole(all_progress)} | usage()

    async def chunks(first: Progress) -> AsyncIterator[Json]:
        yield head | {"choices": [choices.chunk(first)]}
        async for progress in all_progress:
            yield head | {"choices": [choices.chunk(progress)]}
        if includes_usage:
            yield head | {"choices": []} | usage()

    # Until the first token, a failure can still have a status of its own.
    return EventStream(chunks(await anext(all_progress)), error_body)


def _plain_message(message: Json) -> Json:
    """Chat templates of text models know neither OpenAI's developer nor content in parts."""
    if message.get("role") == "developer":
        message = message | {"role": "system"}
    if not isinstance(parts := message.get("content"), list):
        return message
    for part in parts:
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise AmxError(f"A message's parts must hold text, and one is of type {kind!s:.40}")
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _by_text(token: Token) -> dict[str, float]:
    """The most likely, and the one chosen. Of parts of characters, which look alike, the best."""
    best: dict[str, float] = {}
    for each in [*token.top, token]:
        best.setdefault(each.text, each.logprob)
    return best


ROUTES = [
    Route("POST", "/v1/chat/completions", chat, error_body),
    Route("POST", "/v1/completions", complete, error_body),
]
