"""What a caller may choose about one reply."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxruntime_ep_amx.generation.grammar import Grammar
from onnxruntime_ep_amx.messages import AmxError

MOST_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = 256  # None runs to the end of the context.
    temperature: float = 0
    top_p: float = 1
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    top_logprobs: int | None = None  # None computes no log-probabilities at all.
    # Left out, these three are the checkpoint's.
    top_k: int | None = None  # 0 keeps all tokens.
    min_p: float | None = None
    repetition_penalty: float | None = None
    # As OpenAI defines them, by the tokens of the reply alone.
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] | None = None
    is_message: bool = False  # The reply is a text of its own, and does not continue the prompt.
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        self._check("temperature", Real, 0, sys.float_info.max, "a number of at least 0")
        self._check("top_p", Real, 0, 1, "a number from 0 to 1")
        if self.max_new_tokens is not None:
            self._check("max_new_tokens", Integral, 1, math.inf, "an integer of at least 1")
        if self.seed is not None:
            self._check("seed", Integral, -math.inf, math.inf, "an integer")
        if self.top_logprobs is not None:
            most = MOST_TOP_LOGPROBS
            self._check("top_logprobs", Integral, 0, most, f"an integer from 0 to {most}")
        if self.top_k is not None:
            self._check("top_k", Integral, 0, math.inf, "an integer of at least 0")
        if self.min_p is not None:
            self._check("min_p", Real, 0, 1, "a number from 0 to 1")
        if self.repetition_penalty is not None:
            self._check("repetition_penalty", Real, 0.01, 100, "a number from 0.01 to 100")
        for name in ("presence_penalty", "frequency_penalty"):
            self._check(name, Real, -2, 2, "a number from -2 to 2")
        is_listed = isinstance(self.stop, str | list | tuple | None)
        if not is_listed or not all(isinstance(each, str) and each for each in self.stop_strings):
            raise AmxError("stop must be a string or a list of strings, of which none is empty")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _check(self, name: str, kind: type, least: float, most: float, wanted: str) -> None:
        value: Any = getattr(self, name)
        value = value.item() if isinstance(value, np.generic) else value
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if not (is_number and least <= value <= most):
            raise AmxError(f"{name} must be {wanted}, not {value!r:.40}")
