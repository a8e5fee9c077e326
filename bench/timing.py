"""Interleaved timing: contenders take turns, so that a machine's drift falls on all alike."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Input = TypeVar("Input")
Name = TypeVar("Name")


@dataclass(frozen=True)
class Timing:
    seconds: list[float]

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def p95(self) -> float:
        return float(np.percentile(self.seconds, 95))


def timed(function: Callable[[Input], object]) -> Callable[[Input], float]:
    """Make a contender of a function: it then returns the seconds that it took."""

    def contender(argument: Input) -> float:
        start = time.perf_counter()
        function(argument)
        return time.perf_counter() - start

    return contender


def interleave(
    contenders: Mapping[Name, Callable[[Input], float]],
    fresh_input: Callable[[], Input],
    *,
    rounds: int,
    seconds: float = 0.0,
) -> dict[Name, Timing]:
    """Play at least `rounds` rounds, and more until `seconds` have passed. Warm up beforehand.

    A round gives one fresh input to every contender, in a new order, so that none always inherits
    the caches and the clock speed that the same rival left behind.
    """
    timings = {name: Timing([]) for name in contenders}
    order = random.Random(0)
    deadline = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < deadline:
        argument = fresh_input()
        for name in order.sample(list(contenders), len(contenders)):
            timings[name].seconds.append(contenders[name](argument))
        rounds -= 1
    return timings
