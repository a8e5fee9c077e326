"""What a caller chooses about replies, in the form in which a job records it."""

import json
from dataclasses import dataclass
from typing import Any

from onnxruntime_ep_amx.generation.conversations import TemplateInputs
from onnxruntime_ep_amx.generation.grammar import Grammar
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.schemas import Json, as_json, read_schema
from onnxruntime_ep_amx.generation.tools import read_tools
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.options import TaskOptions

_AS_JSON = ("schema", "tools", "template_variables", "conversation")


@dataclass(frozen=True, kw_only=True)
class ReplyOptions(TaskOptions):
    """`Generator.generate` describes them. Those that hold objects are kept as JSON text."""

    max_new_tokens: int | None = 256
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    stop: Any = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    schema: Any = None
    tools: Any = None
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    template_variables: Any = None
    # How a table's row becomes a prompt.
    template: str | None = None
    chat: bool = False
    conversation: Any = None  # The messages before it.

    def __post_init__(self) -> None:
        for name in _AS_JSON:
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, as_json(value, name))
        if isinstance(self.stop, list):
            object.__setattr__(self, "stop", tuple(self.stop))

    def loaded(self, name: str) -> Any:
        try:
            return None if (text := getattr(self, name)) is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise AmxError(f"{name} is not valid JSON: {error}") from error

    @property
    def json_schema(self) -> Json | None:
        return None if self.schema is None else read_schema(self.loaded("schema"))

    @property
    def template_inputs(self) -> TemplateInputs:
        if not isinstance(variables := self.loaded("template_variables") or {}, dict):
            raise AmxError("template_variables must map names to values")
        tools = read_tools(
            self.loaded("tools"), self.tool_choice, parallel=self.parallel_tool_calls
        )
        return TemplateInputs(tools, variables)

    def for_engine(self, model: LanguageModel) -> Options:
        schema, tools = self.json_schema, self.template_inputs.tools
        return Options(
            max_new_tokens=self.max_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stop=self.stop,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            grammar=None if schema is None and not tools else Grammar(model, schema, tools),
        )
