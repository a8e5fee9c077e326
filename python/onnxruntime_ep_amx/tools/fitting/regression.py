"""Multinomial logistic regression. It is all that we would need SciPy and scikit-learn for."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.running.scores import Floats

Indices = NDArray[np.intp]

# scikit-learn's C, for vectors that are centred and have a mean squared length of 1.
INVERSE_PENALTY = 30.0

_LOGITS_AT_ONCE = 1 << 22
_MOST_STEPS = 500
_REMEMBERED_STEPS = 10
_LEAST_GAIN = 1e-6  # Of the loss. Float32 tells no smaller one from rounding.
_MOST_HALVINGS = 30


class Head(NamedTuple):
    weights: Floats  # [labels, width]
    bias: Floats

    def best(self, vectors: Floats) -> Indices:
        return np.asarray((vectors @ self.weights.T + self.bias).argmax(1))


def fit_head(vectors: Floats, targets: Indices, labels: int) -> Head:
    # Some embedders keep all vectors in a narrow cone. After this, one penalty suits them all.
    mean = vectors.mean(0)
    features = vectors - mean
    spread = np.linalg.norm(features) / len(features) ** 0.5 or np.float32(1)
    features /= spread
    block = max(_LOGITS_AT_ONCE // labels, 1)

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        weights, bias = parameters[:, :-1], parameters[:, -1]
        loss = float(np.square(weights).sum(dtype=np.float64)) / (2 * INVERSE_PENALTY)
        gradient = parameters / np.float32(INVERSE_PENALTY)
        gradient[:, -1] = 0
        for first in range(0, len(features), block):
            x, y = features[first : first + block], targets[first : first + block]
            logits, right = x @ weights.T + bias, (np.arange(len(y)), y)
            logits -= logits.max(1, keepdims=True)
            errors = np.exp(logits)
            totals = errors.sum(1)
            loss += float((np.log(totals) - logits[right]).sum(dtype=np.float64))
            errors /= totals[:, None]
            errors[right] -= 1
            gradient[:, :-1] += errors.T @ x
            gradient[:, -1] += errors.sum(0)
        return loss, gradient

    found = _minimize(loss_and_gradient, np.zeros((labels, vectors.shape[1] + 1), np.float32))
    weights = found[:, :-1] / spread
    return Head(weights, found[:, -1] - weights @ mean)


def _minimize(function: Callable[[Floats], tuple[float, Floats]], x: Floats) -> Floats:
    """L-BFGS, with a backtracking line search."""
    history: deque[tuple[Floats, Floats]] = deque(maxlen=_REMEMBERED_STEPS)
    loss, gradient = function(x)
    for _ in range(_MOST_STEPS):
        step = -_times_inverse_hessian(gradient, history)
        for _ in range(_MOST_HALVINGS):
            new_loss, new_gradient = function(x + step)
            if new_loss < loss + 1e-4 * float(np.vdot(gradient, step)):
                break
            step /= 2
        else:
            break
        x = x + step
        if loss - new_loss < _LEAST_GAIN * loss:
            break
        if np.vdot(step, change := new_gradient - gradient) > 0:
            history.append((step, change))
        loss, gradient = new_loss, new_gradient
    return x


def _times_inverse_hessian(gradient: Floats, history: deque[tuple[Floats, Floats]]) -> Floats:
    """As the last steps, and the changes of the gradient over them, let one estimate it."""
    if not history:
        return gradient / np.float32(max(float(np.linalg.norm(gradient)), 1))
    product, shares = gradient.copy(), []
    for step, change in reversed(history):
        shares.append(np.vdot(step, product) / np.vdot(step, change))
        product -= shares[-1] * change
    step, change = history[-1]
    product *= np.vdot(step, change) / np.vdot(change, change)
    for (step, change), share in zip(history, reversed(shares), strict=True):
        product += (share - np.vdot(change, product) / np.vdot(step, change)) * step
    return product
