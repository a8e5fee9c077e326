"""One reply in the making: it is given logits, and turns them into tokens and text."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.sampling import Sampler, most_likely
from onnxruntime_ep_amx.generation.speculation import PromptLookup
from onnxruntime_ep_amx.generation.stopping import TextStream
from onnxruntime_ep_amx.running.scores import Floats, log_sum_exp
from onnxruntime_ep_amx.text.vocabulary import Vocabulary

# An end token, a stop string, the caller's limit, or the model's.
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
        self._stream = TextStream([*options.stop_strings, *model.manifest.stop_strings])
        self._pieces: list[str] = []
        self._opens_text = options.is_message or not any(map(model.vocabulary.shown, prompt))

    @property
    def unread(self) -> int:
        """The tokens that a run has yet to compute. While decoding, that is the last alone."""
        return len(self.ids) - self.computed

    @property
    def completion_tokens(self) -> int:
        return len(self.ids) - self.prompt_tokens

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def draft(self, most: int) -> list[int]:
        return self._lookup.draft(min(most, self._most_tokens - self.completion_tokens - 1))

    def advance(self, logits: Floats, draft: Sequence[int]) -> Delta:
        """`logits` follow the last token and each drafted one. They hold while the draft does."""
        first_piece, tokens = len(self._pieces), []
        for its_logits, drafted in zip(logits, [*draft, None], strict=True):
            id = self._sampler.choose(its_logits, self.ids)
            self._append(id)
            if self._options.top_logprobs is not None and id not in self._model.end_tokens:
                tokens.append(self._scored(id, its_logits, self._options.top_logprobs))
            if self.finish_reason or id != drafted:
                break
        self.computed = len(self.ids) - 1
        return Delta(self, "".join(self._pieces[first_piece:]), tokens, self.finish_reason)

    def _append(self, id: int) -> None:
        self.ids.append(id)
        self._lookup.update()
        ends = id in self._model.end_tokens
        if ends:
            self.finish_reason = "end"
        elif self.completion_tokens == self._options.max_new_tokens:
            self.finish_reason = "max_new_tokens"
        elif self.completion_tokens == self._most_tokens:
            self.finish_reason = "context"
        vocabulary, is_last = self._model.vocabulary, self.finish_reason is not None
        if ends or not vocabulary.shown(id):
            shown, hidden = b"", vocabulary.spelling(id).decode(errors="replace")
        else:
            shown, hidden = vocabulary.shown(id, is_first=self._opens_text), ""
            self._opens_text = False
        self._pieces.append(self._stream.add(shown, hidden, is_last=is_last))
        if self._stream.stopped and not ends:
            self.finish_reason = "stop"

    def _scored(self, id: int, logits: Floats, count: int) -> Token:
        total = log_sum_exp(logits)
        likely = most_likely(logits, count).tolist() if count else []
        best = sorted(likely, key=lambda each: -logits[each])[:count]
        top = b"".join(_ID_AND_LOGPROB.pack(each, float(logits[each]) - total) for each in best)
        return Token(id, float(logits[id]) - total, self._model.vocabulary, top)
