"""One language model's replies, which join and leave its running batch between any two steps."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import Delta, Reply
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.serving.limits import Limits
from onnxruntime_ep_amx.serving.metrics import ModelMetrics
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.scheduler import Lane, Scheduler

# Every running reply stalls for a piece of a prompt, so that is smaller than other batches.
_PIECES_IN_A_BATCH = 4


class Prompt(NamedTuple):
    ids: list[int]
    options: Options


class Progress(NamedTuple):
    choice: int  # Which of the request's prompts it answers.
    delta: Delta
    new_tokens: int


class Job:
    """One request's prompts, and what has been made of them and not yet read."""

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.waiting = deque(enumerate(prompts))
        self.unread: asyncio.Queue[Progress | Exception] = asyncio.Queue()
        self.is_dropped = False
        self.queued_at = time.perf_counter()
        self._unfinished = len(prompts)

    async def progress(self) -> AsyncIterator[Progress]:
        while self._unfinished:
            if isinstance(progress := await self.unread.get(), Exception):
                raise progress
            self._unfinished -= progress.delta.finish_reason is not None
            yield progress


@dataclass
class _Running:
    job: Job
    choice: int
    tokens: int = 0


class ReplyLane(Lane):
    def __init__(
        self, served: ServedModel, limits: Limits, scheduler: Scheduler, metrics: ModelMetrics
    ) -> None:
        self._served, self._most_replies = served, limits.max_replies
        self._scheduler, self._metrics = scheduler, metrics
        piece = max(limits.batch_tokens // _PIECES_IN_A_BATCH, 1)
        self._engine = Engine(cast(LanguageModel, served.model), prefill_tokens=piece)
        self._jobs: deque[Job] = deque()  # Those with a prompt that has not joined.
        self._running: dict[Reply, _Running] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._running)

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        self._scheduler.wake(self)

    def drop(self, job: Job) -> None:
        """A step may be under way, so its running replies leave before the next."""
        job.is_dropped = True
        if job in self._jobs:
            self._jobs.remove(job)

    async def take_turn(self) -> None:
        for reply in [reply for reply, its in self._running.items() if its.job.is_dropped]:
            self._engine.cancel(reply)
            del self._running[reply]
        joining = self._joining()
        jobs = [its.job for its in self._running.values()] + [its.job for its, _ in joining]
        if not jobs:
            return
        try:
            with self._metrics.batch_seconds.time():
                deltas, failures = await self._scheduler.run(self._step, joining)
        except Exception as error:  # No prompt is at fault, as each has been checked.
            for job in jobs:
                self._fail(job, error)
            return
        self._metrics.batch_size.observe(len(jobs))
        for delta in deltas:
            self._deliver(delta)
        for reply, failure in failures.items():
            self._fail(self._running[reply].job, failure)

    def _joining(self) -> list[tuple[_Running, Prompt]]:
        """The requests take turns at the free places, a prompt each."""
        joining: list[tuple[_Running, Prompt]] = []
        while self._jobs and len(self._running) + len(joining) < self._most_replies:
            job = self._jobs.popleft()
            choice, prompt = job.waiting.popleft()
            joining.append((_Running(job, choice), prompt))
            if job.waiting:
                self._jobs.append(job)
            if choice == 0:
                waited = time.perf_counter() - job.queued_at
                self._metrics.queue_seconds.observe(waited)
            self._metrics.input_tokens.inc(len(prompt.ids))
        return joining

    def _step(
        self, joining: list[tuple[_Running, Prompt]]
    ) -> tuple[list[Delta], dict[Reply, Exception]]:
        """On the models' thread, since even adding a prompt takes time for each of its tokens."""
        self._served.check_health()
        for running, prompt in joining:
            self._running[self._engine.add(*prompt)] = running
        failures: dict[Reply, Exception] = {}
        return self._engine.step(on_failure=failures.__setitem__), failures

    def _deliver(self, delta: Delta) -> None:
        running = self._running[delta.reply]
        if running.choice == running.tokens == 0:
            waited = time.perf_counter() - running.job.queued_at
            self._metrics.first_token_seconds.observe(waited)
        new_tokens = delta.reply.completion_tokens - running.tokens
        running.tokens += new_tokens
        self._metrics.generated_tokens.inc(new_tokens)
        running.job.unread.put_nowait(Progress(running.choice, delta, new_tokens))
        if delta.finish_reason:
            del self._running[delta.reply]

    def _fail(self, job: Job, error: Exception) -> None:
        job.unread.put_nowait(error)
        self.drop(job)
