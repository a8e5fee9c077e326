"""Choosing the next token from its logits, in transformers' order of steps and without a sort."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import Description

# Temperatures beyond these choose as these do, and would overflow float32.
_COLDEST, _HOTTEST = 1e-30, 1e30
# NumPy sums or searches a block with vectors, but takes a running sum one element at a time.
_BLOCK = 512


class Sampler:
    """Each reply has its own, so its random numbers depend on nothing but its seed and logits."""

    def __init__(self, options: Options, checkpoint: Description) -> None:
        self._options, self._checkpoint = options, checkpoint
        seed = None if options.seed is None else int(options.seed) % 2**64
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Floats, earlier: Sequence[int]) -> int:
        logits = self._penalised(logits, earlier)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise RunError("The model's logits are not finite")
        if self._options.temperature == 0:
            return best
        top_k = self._checkpoint.top_k
        ids = most_likely(logits, top_k) if top_k else None
        temperature = np.float32(min(max(self._options.temperature, _COLDEST), _HOTTEST))
        weights = (logits if ids is None else logits[ids]) - logits[best]
        weights /= temperature
        drawn = self._draw_from_nucleus(np.exp(weights, out=weights))
        return drawn if ids is None else int(ids[drawn])

    def _penalised(self, logits: Floats, earlier: Sequence[int]) -> Floats:
        penalty, suppressed = self._checkpoint.repetition_penalty, self._checkpoint.suppress_tokens
        if penalty == 1 and not suppressed:
            return logits
        logits, seen = logits.copy(), np.array(earlier)
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        logits[[id for id in suppressed if id < len(logits)]] = -np.inf
        return logits

    def _draw_from_nucleus(self, weights: Floats) -> int:
        """A token is in the nucleus if the heavier ones weigh less than top_p of the whole.

        One that is not rules out all that are no heavier, and the next draw is among the rest.
        That leaves the nucleus' own proportions, and halves the surplus on average.
        """
        drawn = self._draw(weights)
        if self._options.top_p == 1:
            return drawn
        enough = self._options.top_p * weights.sum()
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
