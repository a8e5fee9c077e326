"""Which tokens a reply may take, so that it fits a schema or calls a tool. llguidance decides."""

import json
import re

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.schemas import Json
from onnxruntime_ep_amx.generation.tools import CallFormat, Tools
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import Floats

# The spacing that models see most, and no other: it is then forced, and cannot run on.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_AFTER_THINKING = "\n\n"
# Half of llguidance's own bounds on the work for one token, which a step's other replies wait for.
_STEP_FUEL, _STEP_ITEMS = 100_000, 25_000
_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")


class Grammar:
    """Compiled, for any number of replies. They share the states that its lexer has met."""

    def __init__(
        self,
        model: LanguageModel,
        schema: Json | None,
        tools: Tools | None,
        lexer_states: int | None = None,
    ) -> None:
        """`lexer_states` bounds its memory."""
        self._model = model
        self.has_schema = schema is not None
        self.calls = _call_format(model, tools, self.has_schema) if tools else None
        # Whether an answer that starts with a brace is a call, with no token before it.
        self.has_bare_calls = bool(
            tools
            and self.calls
            and self.calls.closing is None
            and (tools.is_required or schema is None)
        )
        self._limits = LLParserLimits(
            max_lexer_states=lexer_states,
            step_lexer_fuel=_STEP_FUEL,
            step_max_items=_STEP_ITEMS,
            verbose_errors=False,
        )
        self._matcher = self._compile(self._rules(schema, tools))
        if self._matcher.is_error():
            raise self._refusal(schema, tools)
        trial = self.start(opens_thinking=True, closes_thinking=True)
        for _ in range(2):  # An endless forced start shows only after its first token.
            trial.consume(int(trial.allowed(np.zeros(model.vocab_size, np.float32)).argmax()))

    def start(self, *, opens_thinking: bool, closes_thinking: bool) -> "Constraint":
        """For a reply whose prompt has done so much already."""
        matcher = self._matcher.deep_copy()
        if thinking := self._model.chat.thinking:
            gap = self._model.grammar_tokenizer.tokenize_str(_AFTER_THINKING)
            done = [thinking.opening] * opens_thinking + [thinking.closing, *gap] * closes_thinking
            matcher.consume_tokens(done)
        return Constraint(matcher)

    def _rules(self, schema: Json | None, tools: Tools | None) -> str:
        """In Lark's syntax."""
        start = "answer"
        if thinking := self._model.chat.thinking:
            thought = f"<[{thinking.opening}]> TEXT? <[{thinking.closing}]>"
            start = f"({thought} {_literal(_AFTER_THINKING)})? answer"
        if not tools:
            answer = "value"
        elif tools.is_required:
            answer = "calls"
        elif schema is not None:
            answer = "calls | value"
        else:
            answer = "calls | NO_CALL?" if self.has_bare_calls else "TEXT? calls?"
        rules = [
            f"start: {start}",
            f"answer: {answer}",
            "TEXT: /(?s:.+)/",
            "NO_CALL: /[^{](?s:.*)/",
        ]
        if schema is not None and "value" in answer:
            rules.append(f"value: {_json_rule(schema)}")
        if tools and self.calls:
            rules += self._call_rules(tools, self.calls)
        return "\n".join(rules)

    def _call_rules(self, tools: Tools, format: CallFormat) -> list[str]:
        bodies = [
            f"tool{index}: {_literal(format.head(name))} {_json_rule(schema)}"
            for index, (name, schema) in enumerate(tools.parameters.items())
        ]
        call = f"({' | '.join(f'tool{at}' for at in range(len(bodies)))}) {_literal(format.tail)}"
        if format.opening is not None:
            call = f"<[{format.opening}]>{'?' * self.has_bare_calls} {call}"
        if format.closing is not None:
            call = f"{call} <[{format.closing}]>"
        further = r' ("\n" call)*' * (tools.is_parallel and format.closing is not None)
        return [f"calls: call{further}", f"call: {call}", *bodies]

    def _compile(self, rules: str) -> LLMatcher:
        return LLMatcher(self._model.grammar_tokenizer, rules, log_level=0, limits=self._limits)

    def _refusal(self, schema: Json | None, tools: Tools | None) -> AmxError:
        """Names the schema that is at fault alone, if there is one."""
        named = {} if schema is None else {"The schema": schema}
        for name, its in tools.parameters.items() if tools else ():
            named[f"The schema of the tool {name}"] = its
        alone = ((name, self._compile(f"start: {_json_rule(its)}")) for name, its in named.items())
        name, matcher = next((it for it in alone if it[1].is_error()), ("The tools", self._matcher))
        return AmxError(f"{name} cannot be enforced: {_cause(matcher)}")


class Constraint:
    """One reply's place in its grammar. Only `allowed` raises, also for an earlier fault."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        """Whether the reply fits, and nothing can follow."""
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def allowed(self, logits: Floats) -> Floats:
        """A copy, with minus infinity for every token that does not fit."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_stopped() and not self.is_complete:
            raise AmxError(f"The schema cannot be enforced: {_cause(self._matcher)}")
        fits = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        return np.where(fits, logits, np.float32(-np.inf))

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def consume(self, id: int) -> None:
        self._matcher.consume_token(id)


def _call_format(model: LanguageModel, tools: Tools, has_schema: bool) -> CallFormat:
    format = model.chat.call_format
    if tools.is_required:
        return format or CallFormat()
    if format is None:
        raise AmxError(
            'The tool_choice "auto" is not supported for this model, whose chat template writes '
            "no calls in Qwen's or Llama's format. Choose \"required\", or name a tool"
        )
    if has_schema and format.opening is None:
        raise AmxError(
            'The tool_choice "auto" is not supported together with a schema for this model, as '
            "nothing would tell a call from an answer"
        )
    return format


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _cause(matcher: LLMatcher) -> str:
    first_line = (matcher.get_error() or matcher.stop_reason()).splitlines()[0]
    if "NoExtension" in first_line:
        return "nothing fits it that this model's tokens can spell"
    return _PLACE.sub("", first_line)[:300]
