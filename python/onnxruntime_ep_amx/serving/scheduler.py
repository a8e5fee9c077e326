"""One thread runs every model, a batch at a time, so that each batch has all the cores.

Work waits in lanes, and the lane that has had the least time goes next. No batch waits to fill: it
is whatever has arrived while the last one ran. Only the event loop touches a lane, so none locks.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


class Lane(ABC):
    seconds = 0.0  # How long its turns have taken.

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    async def take_turn(self) -> None:
        """Runs at most one batch. Its failure goes to the batch's requests, and is not raised."""


class Scheduler:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "amx-models")
        self._lanes: list[Lane] = []
        self._draining: asyncio.Task[None] | None = None

    def wake(self, lane: Lane) -> None:
        """Says that `lane` has work. Nothing needs starting, as a mounted app has no lifespan."""
        if self._draining is None or self._draining.done():
            self._lanes.clear()
            self._draining = asyncio.create_task(self._drain())
        if lane not in self._lanes:
            lane.seconds = 0.0
            self._lanes.append(lane)

    async def run(self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def _drain(self) -> None:
        while waiting := [lane for lane in self._lanes if lane.has_work]:
            chosen = min(waiting, key=lambda lane: lane.seconds)
            head_start = chosen.seconds
            for lane in self._lanes:  # An idle lane saves up no time.
                lane.seconds = max(lane.seconds - head_start, 0.0)
            start = time.perf_counter()
            await chosen.take_turn()
            chosen.seconds += time.perf_counter() - start
