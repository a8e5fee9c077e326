"""Choosing the next token from its logits, in transformers' order of steps and without a sort."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import Manifest

Setting = TypeVar("Setting")

# Temperatures beyond these choose as these do, and would overflow float32.
_COLDEST, _HOTTEST = 1e-30, 1e30
# NumPy sums or searches a block with vectors, but takes a running sum one element at a time.
_BLOCK = 512


class Sampler:
    """Each reply has its own, so its random numbers depend on nothing but its seed and logits."""

    def __init__(self, options: Options, checkpoint: Manifest) -> None:
        self._options, self._suppressed = options, checkpoint.suppress_tokens
        self._top_k = given_or(options.top_k, checkpoint.top_k)
        self._min_p = given_or(options.min_p, checkpoint.min_p)
        self._penalty = given_or(options.repetition_penalty, checkpoint.repetition_penalty)
        self._chosen = Counter[int]()
        seed = None if options.seed is None else int(options.seed) % 2**64
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Floats, earlier: Sequence[int]) -> int:
        return self.count(self._choose(self._adjusted(logits, earlier)))

    def count(self, id: int) -> int:
        """The penalties count a token that was not chosen here, too."""
        self._chosen[id] += 1
        return id

    def _choose(self, logits: Floats) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RunError("The model's logits are not finite")
        if self._options.temperature == 0:
            return best
        ids = most_likely(logits, self._top_k) if self._top_k else None
        temperature = np.float32(min(max(self._options.temperature, _COLDEST), _HOTTEST))
        weights = (logits if ids is None else logits[ids]) - logits[best]
        weights /= temperature
        drawn = self._draw_from_nucleus(np.exp(weights, out=weights))
        return drawn if ids is None else int(ids[drawn])

    def _adjusted(self, logits: Floats, earlier: Sequence[int]) -> Floats:
        bias, penalty = self._options.logit_bias, self._penalty
        presence, frequency = self._options.presence_penalty, self._options.frequency_penalty
        if penalty == 1 and not (bias or presence or frequency or self._suppressed):
            return logits
        logits = logits.copy()
        if bias:
            logits[list(bias)] += list(bias.values())
        if penalty != 1:
            seen = np.array(earlier)
            logits[seen] = np.where(
                logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty
            )
        if presence or frequency:
            logits[list(self._chosen)] -= presence + frequency * np.array([*self._chosen.values()])
        logits[[id for id in self._suppressed if id < len(logits)]] = -np.inf
        return logits

    def _draw_from_nucleus(self, weights: Floats) -> int:
        """A token is in the nucleus if the heavier ones weigh less than top_p of the whole.

        One that is not rules out all that are no heavier, and the next draw is among the rest.
        That leaves the nucleus' own proportions, and halves the surplus on average.
        """
        enough = None if self._options.top_p == 1 else self._options.top_p * weights.sum()
        if self._min_p:
            weights[weights < self._min_p] = 0  # The heaviest weighs 1.
        drawn = self._draw(weights)
        if enough is None:
            return drawn
        ids = np.flatnonzero(weights > weights[drawn])
        while ids.size and (heavier := weights[ids]).sum() >= enough:
            drawn = int(ids[self._draw(heavier)])
            ids = ids[np.flatnonzero(heavier > weights[drawn])]
        return drawn

    def _draw(self, weights: Floats) -> int:
        if len(weights) > _BLOCK:
            start = _BLOCK * self._draw(_by_block(np.add, weights))
            return start + self._draw(weights[start : start + _BLOCK])
        sums = np.cumsum(weights, dtype=np.float64)
        return int(sums.searchsorted((1 - self._random.random()) * sums[-1]))


def given_or(given: Setting | None, default: Setting) -> Setting:
    return default if given is None else given


def most_likely(logits: Floats, count: int) -> NDArray[np.intp]:
    """The ids of the `count` largest logits, and of any that tie with the last, in rising order."""
    maxima = _by_block(np.maximum, logits)
    ids = np.flatnonzero(logits >= _ranked(maxima, count))  # Those blocks alone hold enough.
    return ids[logits[ids] >= _ranked(logits[ids], count)]


def _ranked(values: Floats, rank: int) -> float:
    """The value with that rank, where the largest has 1."""
    return float(np.partition(values, -rank)[-rank]) if rank <= len(values) else -np.inf


def _by_block(operation: np.ufunc, values: Floats) -> Floats:
    return operation.reduceat(values, np.arange(0, len(values), _BLOCK))
