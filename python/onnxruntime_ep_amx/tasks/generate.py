"""A reply to each prompt. generation/ makes it, a step at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxruntime_ep_amx.generation.completion import Completion, Stream, warn_of_cuts
from onnxruntime_ep_amx.generation.conversations import TemplateInputs
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.many import REPLIES_AT_ONCE, replies_to
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.schemas import Schema
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Outputs
from onnxruntime_ep_amx.tasks.base.columns import ERROR_COLUMN, Column, Kind, Values, unique
from onnxruntime_ep_amx.tasks.base.fields import Field, fields_of
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.reply_options import ReplyOptions
from onnxruntime_ep_amx.tasks.base.rounds import Computation, Rounds, Usage
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text, special_tokens_warning
from onnxruntime_ep_amx.text.row_templates import filled, placeholders

Cells = list[list[Any]]  # For each input, one for each column but the error's.


class GenerateTask(Task[ReplyOptions, Cells]):
    """Its rounds yield no rows, as the engine runs the model. In the server a lane does."""

    NAME, MODEL, OPTIONS = "generate", LanguageModel, ReplyOptions
    window_rows = 2 * REPLIES_AT_ONCE
    model: LanguageModel

    @classmethod
    def input_columns(cls, options: ReplyOptions, column: str) -> list[str]:
        names = placeholders(options.template or "{text}")
        return [column if name == cls.COLUMN else name for name in names]

    def encode(
        self, inputs: Iterable[Input], options: ReplyOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        """A prompt that cannot be answered is a row with an error."""
        template_inputs, earlier = options.template_inputs, options.loaded("conversation") or []
        rows = []
        for cells in inputs:
            try:
                rows.append(self._prompt(cells, options, template_inputs, earlier))
            except AmxError as error:
                rows.append(Encoded([], error=str(error)))
        return rows

    def rounds(
        self, inputs: Sequence[Encoded], options: ReplyOptions, usage: Usage
    ) -> Rounds[Cells]:
        yield from ()
        schema = options.json_schema
        parts, fields = self._parts(options), [] if schema is None else fields_of(schema)
        results: Cells = [[None] * (len(fields) + len(parts))] * len(inputs)
        for index, reply in replies_to(self.model, inputs, options.for_engine(self.model)):
            if isinstance(reply, Exception):
                usage.errors[index] = str(reply)
                continue
            usage.tokens += len(reply.ids)
            try:
                results[index] = _cells(Completion.of(reply, schema), fields, parts)
            except AmxError as error:
                usage.errors[index] = str(error)
        return results

    def columns(self, options: ReplyOptions) -> list[Column]:
        def values(at: int, done: Computation[Cells]) -> Values:
            return [cells[at] for cells in done.results]

        schema = options.json_schema
        fields = [*([] if schema is None else fields_of(schema)), *self._parts(options)]
        _, *names = unique([ERROR_COLUMN.name, *(it.key or "reply" for it in fields)])
        columns = (
            Column(name, it.kind, partial(values, at), (("item", it.item),) if it.item else ())
            for at, (name, it) in enumerate(zip(names, fields, strict=True))
        )
        return [*columns, ERROR_COLUMN]

    def check_job(self, options: ReplyOptions, texts: int) -> None:
        options.for_engine(self.model)
        if error := self.encode([["a"] * texts], options)[0].error:
            raise AmxError(error)

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Outputs:
        last_tokens = [LogitsRow(row.ids, 1) for row in rows]
        return list(self.model.next_token_logits(last_tokens, keep or Keep.REPEATED))

    def warm_up(self) -> None:
        """Indexing the vocabulary holds Python's lock, which would stall a server's requests."""
        super().warm_up()
        _ = self.model.grammar_tokenizer

    def _parts(self, options: ReplyOptions) -> list[Field]:
        """The columns beside a schema's."""
        has_schema, inputs = options.schema is not None, options.template_inputs
        thinks = self.model.chat.thinking and inputs.variables.get("enable_thinking") is not False
        wanted = {
            Field("reply", Kind.TEXT): not has_schema,
            Field("thinking", Kind.TEXT): thinks,
            Field("tool_calls", Kind.JSON): inputs.tools,
            Field("finish_reason", Kind.TEXT): not has_schema,
        }
        return [field for field, is_wanted in wanted.items() if is_wanted]

    def _prompt(
        self, cells: Input, options: ReplyOptions, inputs: TemplateInputs, earlier: list[Any]
    ) -> Encoded:
        model, tokenizer, prompt = self.model, self.model.tokenizer, cells[0]
        is_template = options.template not in (None, "{text}")
        if is_template:
            if any(map(is_conversation, cells)):
                raise AmxError("A conversation cannot be put into a template")
            texts = ["" if cell is None else str(cell) for cell in cells]
            named = dict(zip(placeholders(options.template or ""), texts, strict=True))
            prompt = filled(tokenizer.mark(options.template or ""), named)
        if isinstance(prompt, str) and (options.chat or earlier or any(inputs)):
            prompt = [{"role": "user", "content": prompt}]
        if is_template and isinstance(prompt, str):
            spells = any(map(tokenizer.spelling.search, texts))
            return model.marked_prompt(prompt)._replace(spells_special=spells)
        return model.prompt([*earlier, *prompt] if is_conversation(prompt) else prompt, inputs)


def _cells(reply: Completion, fields: list[Field], parts: list[Field]) -> list[Any]:
    value = reply.parsed if fields else None
    others = {
        "reply": str(reply),
        "thinking": reply.thinking,
        "tool_calls": [call._asdict() for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
    }
    own = [None if value is None else field.cell(value) for field in fields]
    return own + [part.cell(others) for part in parts]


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
        *,
        top_k: int | None = None,
        min_p: float | None = None,
        presence_penalty: float = 0,
        frequency_penalty: float = 0,
        schema: Schema | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Completion:
        """
        Args:
            max_new_tokens: None runs to the end of the context.
            temperature: 0 takes the most likely token each time.
            top_p: Samples among the most likely tokens whose probabilities add up to this.
            seed: Makes sampling repeatable.
            stop: The reply ends before the first of these.
            top_k: Samples among so many tokens, or with 0 among all. Left out, the checkpoint's.
            min_p: Samples among those at least this likely, relative to the best. Likewise.
            presence_penalty: Is taken from the logit of each token that the reply holds.
            frequency_penalty: Likewise, for each time that it holds it.
            schema: A JSON Schema or a pydantic model, which the answer then fits.
            tools: The functions that it may call, as OpenAI describes them.
            tool_choice: "auto", "required", "none", or the name of the one to call.
            parallel_tool_calls: False allows one call at most.
            template_variables: For the chat template, as {"enable_thinking": False}.
        """
        arguments = {name: value for name, value in locals().items() if name != "self"}
        return self.stream(**arguments).reply()

    def stream(
        self,
        prompt: Text,
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        **keywords: Any,
    ) -> Stream:
        """The text of `generate`, in pieces. The model runs only while they are being taken."""
        chosen = _chosen(max_new_tokens, temperature, top_p, seed, stop, keywords)
        (row,), options = self._prepare([prompt], chosen)
        options = replace(options, is_message=row.is_chat)
        return Stream(self._task.model, row.ids, options, keywords.get("schema"))

    def generate_many(
        self,
        prompts: Iterable[Text],
        max_new_tokens: int | None = 256,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        **keywords: Any,
    ) -> list[Completion]:
        """What `generate` gives for each prompt, computed together."""
        chosen = _chosen(max_new_tokens, temperature, top_p, seed, stop, keywords)
        rows, options = self._prepare(listed(prompts), chosen)
        made: dict[int, Completion] = {}
        for index, reply in replies_to(self._task.model, rows, options):
            if isinstance(reply, Exception):
                raise type(reply)(f"Prompt {index}: {reply}") from reply
            made[index] = Completion.of(reply, keywords.get("schema"))
        replies = [made[index] for index in range(len(rows))]
        warn_of_cuts(replies, self._task.model)
        return replies

    def _gives(self) -> str:
        return f"a vocabulary of {self._task.model.vocab_size}"

    def _prepare(self, prompts: list[Text], chosen: ReplyOptions) -> tuple[list[Encoded], Options]:
        options = chosen.for_engine(self._task.model)
        rows = self._task.encode(([prompt] for prompt in prompts), chosen)
        for index, row in enumerate(rows):
            if row.error:
                raise AmxError(f"Prompt {index}: {row.error}" if len(rows) > 1 else row.error)
        if spelling := sum(row.spells_special for row in rows):
            log.warning(special_tokens_warning(spelling, len(rows)))
        return rows, options


def _chosen(
    max_new_tokens: int | None,
    temperature: float,
    top_p: float,
    seed: int | None,
    stop: str | Sequence[str] | None,
    keywords: Mapping[str, Any],
) -> ReplyOptions:
    return ReplyOptions(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        stop=stop,
        **keywords,
    )
