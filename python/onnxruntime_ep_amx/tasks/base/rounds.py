"""From encoded inputs to results, in as many rounds of rows as that takes.

A task yields a round's rows and is sent their outputs. It never runs them itself, so the same code
serves a call, which runs them at once, and the server, where they wait their turn in a lane.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, Generic, TypeVar

from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.model import Outputs
from onnxruntime_ep_amx.text.encoding import Encoded

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")
ResultsT = TypeVar("ResultsT")
Rounds = Generator[Sequence[Encoded], Outputs, ResultsT]

NUMBER_BYTES = 32  # A result's number: in the arrays that it passes through, and in JSON.
_ROUND_TOKENS = 8 * TOKEN_BUDGET  # So that few batches are only partly full.


@dataclass
class Usage:
    tokens: int = 0  # Of all rounds so far.
    result_bytes: int = 0  # A task adds what it keeps between rounds, which the server bounds.
    # Why inputs failed, by their index. Each keeps its place among the results, with any filling.
    errors: dict[int, str] = field(default_factory=dict)


class Computation(Generic[ResultsT]):
    results: ResultsT  # Once `advance` has given None.

    def __init__(self, inputs: Sequence[Encoded], rounds: Rounds[ResultsT], usage: Usage) -> None:
        self.inputs, self._rounds, self.usage = inputs, rounds, usage

    def advance(self, outputs: Any = None) -> Sequence[Encoded] | None:
        """Takes the outputs of the rows that it gave last, and gives the next."""
        try:
            rows = self._rounds.send(outputs)
        except StopIteration as end:
            self.results = end.value
            return None
        self.usage.tokens += sum(len(row.ids) for row in rows)
        return rows


def one_ahead(
    prepare: Callable[[Item], Prepared], items: Iterable[Item]
) -> Iterator[tuple[Item, Prepared]]:
    """A thread prepares each item while the caller works on the one before it."""
    with ThreadPoolExecutor(1) as thread:
        started = ((item, thread.submit(prepare, item)) for item in items)
        for current, _next in pairwise(chain(started, [None])):
            assert current
            item, prepared = current
            yield item, prepared.result()


def in_rounds(items: Iterable[Item], row_of: Callable[[Item], Encoded]) -> Iterator[list[Item]]:
    """Takes only a round's items at a time, so that a long input needs little memory."""
    some, tokens = [], 0
    for item in items:
        some.append(item)
        if (tokens := tokens + len(row_of(item).ids)) >= _ROUND_TOKENS:
            yield some
            some, tokens = [], 0
    if some:
        yield some
