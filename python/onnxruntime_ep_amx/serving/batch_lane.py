"""Continuous batching: the requests for one model take turns to fill its batches."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from onnxruntime_ep_amx.running.batching import batches
from onnxruntime_ep_amx.running.kv_cache import Keep, keep_for
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.serving.metrics import ModelMetrics
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.scheduler import Lane, Scheduler
from onnxruntime_ep_amx.serving.sharing import private_unless_scoped
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.encoding import Encoded

_LOOP_PASSES = 8  # Enough to send a reply, and to read and queue a request.
# A paused batch keeps its activations, and holds up its lane. So each lane takes batches up to this
# many times as large as the one before it does.
_LANE_GROWTH = 4


class Plan(NamedTuple):
    """How one request's rows will run. Each piece runs whole, so a query's documents share it."""

    task: AnyTask
    rows: Sequence[Encoded]
    pieces: list[list[int]]
    keep: Keep
    lane: int  # 0 if the whole request fits a batch, and else by its largest piece.


class _Job:
    """`done` is cancelled when its client leaves."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.pieces = plan, deque(plan.pieces)
        self.outputs: dict[int, Floats] = {}
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.queued_at = time.perf_counter()


class _Piece(NamedTuple):
    job: _Job
    indices: list[int]

    @property
    def rows(self) -> list[Encoded]:
        return [self.job.plan.rows[index] for index in self.indices]


class BatchQueue:
    """Requests of like size share a lane, so that no number of longer ones holds them up."""

    def __init__(
        self, served: ServedModel, budget: int, scheduler: Scheduler, metrics: ModelMetrics
    ) -> None:
        self._budget = budget
        self._lanes = defaultdict[int, _BatchLane](
            lambda: _BatchLane(served, budget, scheduler, metrics)
        )

    def plan(self, task: AnyTask, rows: Sequence[Encoded]) -> Plan:
        rows = private_unless_scoped(rows) if task.manifest.causal else rows
        ids, budget = [row.ids for row in rows], self._budget
        pieces = list(batches(ids, task.batch_cost, budget))
        costs = [task.batch_cost().add(row) for row in ids]
        lane = 0
        if len(pieces) > 1 or sum(costs) > budget:
            lane = 1 + int(math.log(max(*costs, budget) / budget, _LANE_GROWTH))
        return Plan(task, rows, pieces, keep_for(ids), lane)

    async def run(self, plan: Plan) -> list[Floats]:
        job = _Job(plan)
        await self._lanes[plan.lane].run(job)
        return [job.outputs[index] for index in range(len(plan.rows))]


class _BatchLane(Lane):
    def __init__(
        self, served: ServedModel, budget: int, scheduler: Scheduler, metrics: ModelMetrics
    ) -> None:
        self._served, self._budget = served, budget
        self._scheduler, self._metrics = scheduler, metrics
        self._jobs: deque[_Job] = deque()
        self._running: list[_Job] = []

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    async def run(self, job: _Job) -> None:
        self._jobs.append(job)
        self._scheduler.wake(self)
        try:
            await job.done
        finally:
            if job in self._jobs:
                self._jobs.remove(job)
            if job in self._running and all(each.done.done() for each in self._running):
                self._scheduler.cancel(self)

    async def take_turn(self) -> None:
        batch = self._next_batch()
        for job, _ in batch:
            if not job.outputs:
                waited = time.perf_counter() - job.queued_at
                self._metrics.queue_seconds.observe(waited)
        self._running = [job for job, _ in batch]
        await self._run(batch)
        self._running = []
        # They go behind those that came meanwhile.
        self._jobs.extend(job for job, _ in batch if not job.done.done())
        # Replies that went out during the next batch would take a core from it, and its other
        # threads would wait. Requests that have arrived meanwhile also get into that batch.
        for _ in range(_LOOP_PASSES):
            await asyncio.sleep(0)

    def _next_batch(self) -> list[_Piece]:
        """A piece of each request in turn, while they fit. Those of another task or labels wait."""
        first = self._jobs[0]
        task, batch = first.plan.task, list[_Piece]()
        # The first row does not count, as it may be a long template that all share.
        opening = _Piece(first, first.pieces[0]).rows[0].ids
        cost, budget = task.batch_cost(), self._budget + task.model.batch_cost().add(opening)
        for job in [job for job in self._jobs if job.plan.task is task]:
            piece = _Piece(job, job.pieces[0])
            for row in piece.rows:
                cost.add(row.ids)
            if batch and not cost.fits(budget):
                break
            self._jobs.remove(job)
            job.pieces.popleft()
            batch.append(piece)
        return batch

    async def _run(self, batch: list[_Piece]) -> None:
        rows = [row for piece in batch for row in piece.rows]
        task, keep = batch[0].job.plan.task, max(job.plan.keep for job, _ in batch)
        try:
            with self._metrics.batch_seconds.time():
                outputs = iter(await self._scheduler.run(self, self._served.run, rows, task, keep))
        except Exception as error:
            for piece in batch:
                if piece.job.done.done():
                    continue
                if len(batch) == 1:
                    piece.job.done.set_exception(error)
                else:  # Only a request that fails alone is at fault.
                    await self._run([piece])
            return
        self._metrics.batch_size.observe(len(rows))
        self._metrics.input_tokens.inc(sum(len(row.ids) for row in rows))
        for job, indices in batch:
            job.outputs.update({index: next(outputs) for index in indices})
            if not job.pieces and not job.done.done():
                job.done.set_result(None)
