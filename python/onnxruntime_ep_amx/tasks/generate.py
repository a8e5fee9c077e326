"""A reply to each prompt. generation/ makes it, a step at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import FinishReason, Reply
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET, LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Outputs
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Text, special_tokens_warning


class Completion(str):
    """A reply's text, which also says why it ended and how many tokens it took."""

    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int


class GenerateTask(Task[TaskOptions, Outputs]):
    """As a task it gives only the next token's logits: the engine and its lane do the rest."""

    NAME, MODEL = "generate", LanguageModel
    model: LanguageModel

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Outputs:
        last_tokens = [LogitsRow(row.ids, 1) for row in rows]
        return list(self.model.next_token_logits(last_tokens, keep or Keep.REPEATED))

    def rounds(
        self, inputs: Sequence[Encoded], options: TaskOptions, usage: Usage
    ) -> Rounds[Outputs]:
        return (yield inputs)

    def columns(self, options: TaskOptions) -> NoReturn:
        raise AmxError("A Generator adds no columns to a table: call generate for each prompt")


class Generator(Pipeline[GenerateTask]):
    """Continues a text, or answers a conversation. Both share `max_tokens` with the reply."""

    TASK = GenerateTask

    def generate(
        self,
        prompt: Text,
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Completion:
        """
        Args:
            max_new_tokens: None runs to the end of the context.
            temperature: 0 takes the most likely token each time.
            top_p: Samples among the most likely tokens whose probabilities add up to this.
            seed: Makes sampling repeatable.
            stop: The reply ends before the first of these.
        """
        reply, pieces = self._start(prompt, Options(max_new_tokens, temperature, top_p, seed, stop))
        text = Completion("".join(pieces))
        text.finish_reason = reply.finish_reason
        text.prompt_tokens, text.completion_tokens = reply.prompt_tokens, reply.completion_tokens
        return text

    def stream(
        self,
        prompt: Text,
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """The text of `generate`, in pieces. The model runs only while they are being taken."""
        return self._start(prompt, Options(max_new_tokens, temperature, top_p, seed, stop))[1]

    def _gives(self) -> str:
        return f"a vocabulary of {self._task.model.vocab_size}"

    def _start(self, prompt: Text, options: Options) -> tuple[Reply, Iterator[str]]:
        encoded = self._task.model.prompt(prompt)
        if encoded.spells_special:
            log.warning(special_tokens_warning(1, 1))
        engine = Engine(self._task.model, prefill_tokens=TOKEN_BUDGET)
        is_chat = is_conversation(prompt)
        reply = engine.add(encoded.ids, replace(options, is_message=is_chat))
        return reply, self._pieces(engine, reply, is_chat=is_chat)

    def _pieces(self, engine: Engine, reply: Reply, *, is_chat: bool) -> Iterator[str]:
        while engine:
            yield from (delta.text for delta in engine.step() if delta.text)
        if reply.finish_reason == "max_new_tokens":
            log.warning(f"The reply was cut at max_new_tokens, {reply.completion_tokens:,}")
        elif reply.finish_reason == "context":
            log.warning(f"The reply was cut where the context ends, at {self._task.model.context}")
        elif reply.finish_reason == "end" and not (reply.text or is_chat):
            can_chat = self._task.model.manifest.chat_template is not None
            hint = ". To have it answered, pass it as a conversation (--chat)" if can_chat else ""
            log.warning(f"The model ends the text right after the prompt{hint}")
