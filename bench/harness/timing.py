"""Interleaved timing: contenders take turns, so that a machine's drift falls on all alike."""

import math
import random
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

Input = TypeVar("Input")
Name = TypeVar("Name")

TURN_SECONDS = 0.04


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
    referee: Callable[[Mapping[Name, Timing]], Collection[Name]] = list,
    first_round: Mapping[Name, float] | None = None,
) -> dict[Name, Timing]:
    """Play `rounds` rounds, and more until `seconds` have passed. Warm up beforehand.

    A round gives one fresh input to every contender, in a new order, so that none always inherits
    the caches and the clock speed that the same rival left behind. After each, `referee` sees the
    timings of those who played it, and says who plays on. `first_round` is one already played.
    """
    timings = {name: Timing([]) for name in contenders}
    playing = list(contenders)
    if first_round:
        timings = {name: Timing([first_round[name]]) for name in contenders}
        playing, rounds = list(referee(timings)), rounds - 1
    order = random.Random(0)
    deadline = time.perf_counter() + seconds
    while playing and (rounds > 0 or time.perf_counter() < deadline):
        argument = fresh_input()
        for name in order.sample(playing, len(playing)):
            timings[name].seconds.append(contenders[name](argument))
        playing = list(referee({name: timings[name] for name in playing}))
        rounds -= 1
    return timings


def time_turn(function: Callable[[Input], object], inputs: Sequence[Input]) -> float:
    """The median seconds of a call. Of several, the first only wakes the threads and the caches."""
    seconds = [timed(function)(argument) for argument in inputs]
    return float(np.median(seconds[1:] or seconds))


def calls_in_a_turn(seconds: float) -> int:
    """How many calls of this length make a turn that the waking of a process does not mar."""
    return 1 if seconds > TURN_SECONDS else 1 + math.ceil(TURN_SECONDS / 2 / seconds)
