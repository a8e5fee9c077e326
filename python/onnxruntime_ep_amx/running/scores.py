"""From a graph's outputs to the numbers that a caller gets."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.stored.manifest import ScoreFunction

Floats = NDArray[np.float32]


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -logits))


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(weights / weights.sum(1, keepdims=True))


SCORE_FUNCTIONS: dict[ScoreFunction, Callable[[Floats], Floats]] = {
    "softmax": _softmax,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "identity": np.asarray,
}


def log_sum_exp(logits: Floats) -> float:
    """What to take off one vector of logits to get log-probabilities."""
    largest = logits.max()
    return float(largest) + math.log(np.exp(logits - largest).sum())


def unit_length(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(np.float32).tiny))
