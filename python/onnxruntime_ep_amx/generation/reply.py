"""One reply in the making: it is given logits, and turns them into tokens and text."""

import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.parts import CallPiece, Parts
from onnxruntime_ep_amx.generation.sampling import Sampler, most_likely
from onnxruntime_ep_amx.generation.speculation import PromptLookup
from onnxruntime_ep_amx.running.scores import Floats, log_sum_exp
from onnxruntime_ep_amx.text.vocabulary import Vocabulary

# An end token or the end of its grammar, a stop string, the caller's limit, or the model's.
FinishReason = Literal["end", "stop", "max_new_tokens", "context"]

_ID_AND_LOGPROB = struct.Struct("=id")


@dataclass(frozen=True, slots=True)
class Token:
    """A token under the model's own distribution, before any temperature or penalty."""

    id: int
    logprob: float
    _vocabulary: Vocabulary = field(compare=False, repr=False)
    _top: bytes = b""  # Packed, as it may wait long for a client to read it.

    @property
    def top(self) -> list["Token"]:
        """The most likely in its place, best first."""
        pairs = _ID_AND_LOGPROB.iter_unpack(self._top)
        return [Token(id, logprob, self._vocabulary) for id, logprob in pairs]

    @property
    def bytes(self) -> bytes:
        return self._vocabulary.spelling(self.id)

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


class Delta(NamedTuple):
    """What one step has added to a reply."""

    reply: "Reply"
    text: str
    tokens: list[Token]  # Only with `top_logprobs`, and never the end token.
    finish_reason: FinishReason | None
    thinking: str = ""
    calls: Sequence[CallPiece] = ()


class Reply:
    def __init__(self, model: LanguageModel, prompt: Sequence[int], options: Options) -> None:
        model.check_prompt(prompt)
        self.ids = list(prompt)
        self.prompt_tokens = len(prompt)
        self.computed = 0  # How many of its first tokens should be in the cache by now.
        self.finish_reason: FinishReason | None = None
        self._model, self._options = model, options
        self._most_tokens = min(
            model.max_tokens - len(prompt), options.max_new_tokens or model.max_tokens
        )
        self._sampler = Sampler(options, model.manifest)
        self._lookup = PromptLookup(self.ids)
        self.parts = parts = Parts(model, prompt, options)
        self._constraint = options.grammar and options.grammar.start(
            opens_thinking=not parts.may_think,
            closes_thinking=not (parts.may_think or parts.is_thinking),
        )
        self._forced = deque(self._constraint.forced() if self._constraint else ())
        self._fast_forward()

    @property
    def unread(self) -> int:
        """The tokens that a run has yet to compute. While decoding, that is the last alone."""
        return len(self.ids) - self.computed

    @property
    def completion_tokens(self) -> int:
        return len(self.ids) - self.prompt_tokens

    @property
    def text(self) -> str:
        return self.parts.text

    def draft(self, most: int) -> list[int]:
        most = min(most, self._most_tokens - self.completion_tokens - 1)
        return [*islice(self._forced, most)] or self._lookup.draft(most)

    def advance(self, logits: Floats, draft: Sequence[int]) -> Delta:
        """`logits` follow the last token and each drafted one. They hold while the draft does."""
        tokens = []
        for its_logits, drafted in zip(logits, [*draft, None], strict=True):
            id = self._next_token(its_logits)
            self._append(id)
            if self._options.top_logprobs is not None and id not in self._model.end_tokens:
                tokens.append(self._scored(id, its_logits, self._options.top_logprobs))
            if self.finish_reason or id != drafted:
                break
        self.computed = len(self.ids) - 1
        self._fast_forward()
        return self.delta(tokens)

    def delta(self, tokens: Sequence[Token] = ()) -> Delta:
        """All that is new since the last."""
        new = self.parts.take()
        return Delta(self, new.text, [*tokens], self.finish_reason, new.thinking, new.calls)

    def whole(self) -> Delta:
        """All of it at once, without a call that was cut short."""
        calls = [CallPiece(number, *call) for number, call in enumerate(self.parts.calls)]
        return Delta(self, self.text, [], self.finish_reason, self.parts.thinking, calls)

    def _next_token(self, logits: Floats) -> int:
        if self._forced:
            return self._sampler.count(self._forced.popleft())
        allowed = self._constraint.allowed(logits) if self._constraint else logits
        return self._sampler.choose(allowed, self.ids)

    def _fast_forward(self) -> None:
        """The next run reads forced tokens as it would a prompt, unless their logits are wanted."""
        while self._forced and not self.finish_reason and self._options.top_logprobs is None:
            self._append(self._sampler.count(self._forced.popleft()))

    def _append(self, id: int) -> None:
        self.ids.append(id)
        self._lookup.update()
        ends, is_complete = id in self._model.end_tokens, False
        if self._constraint and not ends:
            self._constraint.consume(id)
            is_complete = self._constraint.is_complete
            self._forced = self._forced or deque(self._constraint.forced())
        if ends or is_complete:
            self.finish_reason = "end"
        elif self.completion_tokens == self._options.max_new_tokens:
            self.finish_reason = "max_new_tokens"
        elif self.completion_tokens == self._most_tokens:
            self.finish_reason = "context"
        self.parts.add(id, is_last=self.finish_reason is not None, is_complete=is_complete)
        if self.parts.stopped and not ends:
            self.finish_reason = "stop"

    def _scored(self, id: int, logits: Floats, count: int) -> Token:
        total = log_sum_exp(logits)
        likely = most_likely(logits, count).tolist() if count else []
        best = sorted(likely, key=lambda each: -logits[each])[:count]
        top = b"".join(_ID_AND_LOGPROB.pack(each, float(logits[each]) - total) for each in best)
        return Token(id, float(logits[id]) - total, self._model.vocabulary, top)
