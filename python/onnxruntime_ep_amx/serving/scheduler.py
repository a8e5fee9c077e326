"""Lanes take turns at the cores, so that each batch has them all.

The lane that has had the least time goes next. A batch that outlasts its slice while another lane
waits is paused where it is, on its own thread. No batch waits to fill: it is whatever has arrived
while the last one ran. Only the event loop touches a lane, so none locks.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from onnxruntime_ep_amx.running.gate import Gate, State

Result = TypeVar("Result")

# Long enough to refill the CPU's caches many times over, and for most short requests to finish.
SLICE_SECONDS = 0.1


class Lane(ABC):
    seconds = 0.0  # How long its turns have taken.

    @property
    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    async def take_turn(self) -> None:
        """Runs at most one batch. Its failure goes to the batch's requests, and is not raised."""


class _Worker:
    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "amx-models")
        self.gate = self.thread.submit(Gate).result()
        self.is_cancelled = False

    def set(self, state: State) -> None:
        self.is_cancelled |= state is State.CANCELLED
        self.gate.set(State.CANCELLED if self.is_cancelled else state)


class _Turn(NamedTuple):
    task: asyncio.Task[None]
    worker: _Worker


class Scheduler:
    def __init__(self) -> None:
        self._lanes: list[Lane] = []
        self._turns: dict[Lane, _Turn] = {}  # At most one of them is not paused.
        # A stack, since a thread keeps its working memory: a further one runs only beside a pause.
        self._idle: list[_Worker] = []
        self._draining: asyncio.Task[None] | None = None

    def wake(self, lane: Lane) -> None:
        """Says that `lane` has work. Nothing needs starting, as a mounted app has no lifespan."""
        if self._draining is None or self._draining.done():
            self._lanes.clear()
            self._draining = asyncio.create_task(self._drain())
        if lane not in self._lanes:
            lane.seconds = 0.0
            self._lanes.append(lane)

    async def run(self, lane: Lane, function: Callable[..., Result], *arguments: object) -> Result:
        """For a lane in its turn."""
        thread = self._turns[lane].worker.thread
        return await asyncio.get_running_loop().run_in_executor(thread, function, *arguments)

    def cancel(self, lane: Lane) -> None:
        """Fails the runs of the lane's turn, which nobody waits for any more."""
        if turn := self._turns.get(lane):
            turn.worker.set(State.CANCELLED)

    async def _drain(self) -> None:
        try:
            while waiting := [each for each in self._lanes if each in self._turns or each.has_work]:
                chosen = min(waiting, key=lambda lane: lane.seconds)
                head_start = chosen.seconds
                for lane in self._lanes:  # An idle lane saves up no time.
                    lane.seconds = max(lane.seconds - head_start, 0.0)
                start = time.perf_counter()
                await self._give_slice(chosen)
                chosen.seconds += time.perf_counter() - start
        finally:  # The loop is closing, and a paused thread would never end.
            while self._turns:
                self._turns.popitem()[1].worker.set(State.CANCELLED)

    async def _give_slice(self, lane: Lane) -> None:
        if lane not in self._turns:
            worker = self._idle.pop() if self._idle else _Worker()
            worker.is_cancelled = False
            self._turns[lane] = _Turn(asyncio.create_task(self._take_turn(lane)), worker)
        for other, turn in self._turns.items():
            turn.worker.set(State.OPEN if other is lane else State.CLOSED)
        task, worker = self._turns[lane]
        await asyncio.wait([task], timeout=SLICE_SECONDS)
        if task.done():
            del self._turns[lane]
            self._idle.append(worker)
            task.result()

    @staticmethod
    async def _take_turn(lane: Lane) -> None:
        if lane.has_work:  # Its client may have left before this task began.
            await lane.take_turn()
