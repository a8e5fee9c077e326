"""How many times as fast one contender is as another, and how well the rounds tell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median
from typing import Self

CONFIDENCE = 0.95
PRECISION = 0.05
# In fewer rounds, even the lowest and the highest ratio miss the median more than once in twenty.
FEWEST_FOR_AN_INTERVAL = 6


@dataclass(frozen=True)
class Ratio:
    """The median of the rounds' ratios, with a confidence interval that assumes no distribution."""

    median: float
    low: float
    high: float
    rounds: int

    @classmethod
    def of(cls, theirs: Sequence[float], ours: Sequence[float]) -> Self:
        """From seconds, paired by round. One side may have stopped before the other."""
        ratios = sorted(a / b for a, b in zip(theirs, ours, strict=False))
        outside = _ratios_outside_each_end(len(ratios))
        return cls(median(ratios), ratios[outside], ratios[-1 - outside], len(ratios))

    @property
    def has_interval(self) -> bool:
        return self.rounds >= FEWEST_FOR_AN_INTERVAL

    @property
    def is_precise(self) -> bool:
        reach = max(self.median - self.low, self.high - self.median)
        return self.has_interval and reach <= PRECISION * self.median

    def __str__(self) -> str:
        spread = f"{self.low:.2f}-{self.high:.2f}" if self.has_interval else "few rounds"
        return f"{self.median:.2f}x ({spread})"


def _ratios_outside_each_end(count: int) -> int:
    """Each ratio falls below the true median as a coin falls heads, so the count is binomial."""
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count // 2))
    return max(0, sum(tail <= (1 - CONFIDENCE) / 2 for tail in tails) - 1)
