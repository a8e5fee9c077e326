"""The fields of OpenAI's two requests for text, as prompts and a reply's options."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt

from onnxruntime_ep_amx.generation.conversations import TemplateInputs
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import MOST_TOP_LOGPROBS, Options
from onnxruntime_ep_amx.generation.sampling import given_or
from onnxruntime_ep_amx.generation.schemas import read_schema
from onnxruntime_ep_amx.generation.tools import read_tools
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving import token_ids
from onnxruntime_ep_amx.serving.bodies import Fields, Many, described_as
from onnxruntime_ep_amx.serving.limits import MAX_STOP_CHARACTERS
from onnxruntime_ep_amx.serving.scoring import ModelFields, Strings
from onnxruntime_ep_amx.text.encoding import Encoded

Json = dict[str, Any]

_MOST_BIASED_TOKENS = 1024  # They are applied at every token.
_MOST_BIAS = 100


class _StreamOptions(Fields):
    NEUTRAL: ClassVar = {"continuous_usage_stats": False}
    IGNORED: ClassVar = ("include_obfuscation",)
    include_usage: bool = False


class TextRequest(ModelFields, ABC):
    """Where it is silent on sampling, the checkpoint decides, and after that OpenAI's defaults."""

    n: PositiveInt = 1
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Json = Field(default_factory=dict, max_length=_MOST_BIASED_TOKENS)
    seed: int | None = None
    stop: Strings = None
    stream: bool = False
    stream_options: Json = Field(default_factory=dict)
    # These three are vLLM's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @property
    def includes_usage(self) -> bool:
        return _StreamOptions.parse(self.stream_options).include_usage

    @abstractmethod
    def prompts(self) -> Sequence[Any]: ...

    @abstractmethod
    def encode(self, model: LanguageModel, prompt: Any, inputs: TemplateInputs) -> Encoded: ...

    def template_inputs(self) -> TemplateInputs:
        return TemplateInputs()

    def answer_schema(self) -> Json | None:
        return None

    def options(self, model: LanguageModel) -> Options:
        options = Options(
            temperature=given_or(self.temperature, given_or(model.manifest.temperature, 1)),
            top_p=given_or(self.top_p, given_or(model.manifest.top_p, 1)),
            seed=self.seed,
            stop=self.stop or None,
            top_k=0 if self.top_k == -1 else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=_biases(self.logit_bias, model.vocab_size),
        )
        if sum(map(len, options.stop_strings)) > MAX_STOP_CHARACTERS:
            raise AmxError(f"stop has more than {MAX_STOP_CHARACTERS} characters in all")
        return options


class ChatRequest(TextRequest):
    NEUTRAL: ClassVar = {"modalities": ["text"]}
    IGNORED: ClassVar = (
        "prediction",
        "prompt_cache_options",
        "store",
        "verbosity",
    )
    messages: Many[Json] = Field(min_length=1)
    max_completion_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None  # Its older name.
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_TOP_LOGPROBS)
    reasoning_effort: str | None = None
    tools: Many[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    functions: Many[Json] = Field(default_factory=list)  # Tools in their older form.
    function_call: str | Json = "auto"
    response_format: Json = Field(default_factory=lambda: {"type": "text"})
    chat_template_kwargs: Json = Field(default_factory=dict)  # vLLM's.

    def prompts(self) -> Sequence[Any]:
        return [[*map(_plain_message, self.messages)]]

    def encode(self, model: LanguageModel, prompt: list[Json], inputs: TemplateInputs) -> Encoded:
        return model.prompt(prompt, inputs)

    def template_inputs(self) -> TemplateInputs:
        tools = read_tools(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)
        thinking = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        return TemplateInputs(tools, thinking | self.chat_template_kwargs)

    def answer_schema(self) -> Json | None:
        match self.response_format:
            case {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return read_schema(self.response_format.get("schema") or {"type": "object"})
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return read_schema(schema, "The schema of response_format")
        raise AmxError(
            'response_format must be of the type "text" or "json_object", or be '
            '{"type": "json_schema", "json_schema": {"schema": {...}}}'
        )

    def options(self, model: LanguageModel) -> Options:
        if self.function_call != "none" and (self.functions or self.function_call != "auto"):
            raise AmxError("The option functions is not supported, nor function_call: give tools")
        if self.top_logprobs and not self.logprobs:
            raise AmxError("top_logprobs needs logprobs to be true")
        most = self.max_completion_tokens or self.max_tokens or model.manifest.max_new_tokens
        return replace(
            super().options(model),
            max_new_tokens=most,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            is_message=True,
        )


class CompletionRequest(TextRequest):
    NEUTRAL: ClassVar = {"suffix": ""}
    prompt: Annotated[Any, described_as(str | list[int] | list[str | list[int]])]
    max_tokens: PositiveInt = 16
    logprobs: int | None = Field(None, ge=0, le=MOST_TOP_LOGPROBS)
    echo: bool = False
    best_of: PositiveInt = 1

    def prompts(self) -> Sequence[Any]:
        is_batch = isinstance(self.prompt, list) and not token_ids.is_ids(self.prompt)
        return self.prompt if is_batch else [self.prompt]

    def encode(self, model: LanguageModel, prompt: Any, inputs: TemplateInputs) -> Encoded:
        if isinstance(prompt, str):
            return model.formatted_prompt(prompt)
        if not isinstance(prompt, list) or any(type(id) is not int for id in prompt):
            raise AmxError("prompt must be a string or a list of token ids, or a list of those")
        model.check_prompt(prompt)
        return Encoded(prompt)

    def options(self, model: LanguageModel) -> Options:
        if self.best_of > self.n:
            raise AmxError("The option best_of is not supported, other than as n")
        if self.echo and self.logprobs is not None:
            raise AmxError("The option echo is not supported together with logprobs")
        shared = super().options(model)
        return replace(shared, max_new_tokens=self.max_tokens, top_logprobs=self.logprobs)


def _biases(given: Json, vocab_size: int) -> dict[int, float]:
    for id, bias in given.items():
        if not (id.isdecimal() and len(id) < 10 and int(id) < vocab_size):
            raise AmxError(f"logit_bias names {id!r:.40}, which is not the id of a token")
        if type(bias) not in (int, float) or abs(bias) > _MOST_BIAS:
            raise AmxError(f"logit_bias must hold numbers from -{_MOST_BIAS} to {_MOST_BIAS}")
    return {int(id): bias for id, bias in given.items()}


def _plain_message(message: Json) -> Json:
    """Chat templates of text models know no developer, and no content but a string."""
    if message.get("role") == "developer":
        message = message | {"role": "system"}
    content = given_or(message.get("content"), message.get("refusal") or "")
    if isinstance(content, list):
        content = "\n".join(map(_text_of, content))
    return message | {"content": content}


def _text_of(part: object) -> str:
    if isinstance(part, dict) and isinstance(text := part.get("text", part.get("refusal")), str):
        return text
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    raise AmxError(f"A message's parts must hold text, and one is of type {kind!s:.40}")
