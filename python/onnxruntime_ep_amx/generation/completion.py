"""A reply as a caller gets it: whole, or in pieces."""

import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import FinishReason, Reply
from onnxruntime_ep_amx.generation.tools import ToolCall
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET


class Completion(str):
    """The answer's text, with the reply's other parts, why it ended and how many tokens it took."""

    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    thinking: str
    tool_calls: list[ToolCall]  # Only whole ones.
    _schema: object

    @classmethod
    def of(cls, reply: Reply, schema: object = None) -> Self:
        made = cls(reply.text)
        made.finish_reason, made.thinking = reply.finish_reason, reply.parts.thinking
        made.prompt_tokens, made.completion_tokens = reply.prompt_tokens, reply.completion_tokens
        made.tool_calls = [ToolCall(name, _loads(text)) for name, text in reply.parts.calls]
        made._schema = schema
        return made

    def check_complete(self) -> None:
        """Raises if there is a schema, and the reply was cut before it fitted."""
        if self._schema is not None and self.finish_reason != "end":
            limit = "the context's end" if self.finish_reason == "context" else "max_new_tokens"
            where = ", while the model was thinking" if self.thinking and not self else ""
            raise AmxError(
                f"The reply is not complete: it was cut at {limit} after "
                f"{self.completion_tokens:,} tokens{where}"
            )

    @cached_property
    def parsed(self) -> Any:
        """The JSON value, or an instance of the pydantic model. None if tools were called."""
        if self._schema is None:
            raise AmxError("Only a reply with a schema is parsed")
        self.check_complete()
        if self.tool_calls:
            return None
        if isinstance(self._schema, type) and issubclass(self._schema, BaseModel):
            return self._schema.model_validate_json(self)
        return _loads(self)

    @property
    def message(self) -> dict[str, Any]:
        """For the conversation's next turn."""
        calls = [{"type": "function", "function": call._asdict()} for call in self.tool_calls]
        parts = {"reasoning_content": self.thinking, "tool_calls": calls}
        others = {key: value for key, value in parts.items() if value}
        return {"role": "assistant", "content": str(self), **others}


class Stream(Iterator[str]):
    """The answer's text, in pieces. The model runs only while they are being taken."""

    def __init__(
        self, model: LanguageModel, prompt: Sequence[int], options: Options, schema: object
    ) -> None:
        self._model, self._schema, self._is_chat = model, schema, options.is_message
        self._engine = Engine(model, prefill_tokens=TOKEN_BUDGET)
        self._reply = self._engine.add(prompt, options)
        self._has_ended = False

    def __next__(self) -> str:
        while self._engine:
            if text := "".join(delta.text for delta in self._engine.step()):
                return text
        if not self._has_ended:
            self._has_ended = True
            self._warn()
        raise StopIteration

    def reply(self) -> Completion:
        """All of it, as `generate` gives it. What is left of it is made first."""
        while next(self, None) is not None:
            pass
        return Completion.of(self._reply, self._schema)

    def _warn(self) -> None:
        reply, model = self._reply, self._model
        warn_of_cuts([reply], model)
        if reply.finish_reason == "end" and not (reply.text or self._is_chat):
            can_chat = model.manifest.chat_template is not None
            hint = ". To have it answered, pass it as a conversation (--chat)" if can_chat else ""
            log.warning(f"The model ends the text right after the prompt{hint}")


def warn_of_cuts(replies: Sequence[Reply | Completion], model: LanguageModel) -> None:
    for reason in "max_new_tokens", "context":
        if cut := [reply for reply in replies if reply.finish_reason == reason]:
            who = (
                f"{len(cut):,} of {len(replies):,} replies were" if replies[1:] else "The reply was"
            )
            at_limit = f"at max_new_tokens, {cut[0].completion_tokens:,}"
            at_end = f"where the context ends, at {model.context}"
            log.warning(f"{who} cut {at_end if reason == 'context' else at_limit}")


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # Thousands of digits, or of brackets.
        raise AmxError(f"Python cannot read the reply's JSON: {error}") from error
