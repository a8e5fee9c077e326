"""One language model's replies, which join and leave its running batch between any two steps."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import Delta, Reply
from onnxruntime_ep_amx.running.scopes import Scopes, with_scopes
from onnxruntime_ep_amx.serving.limits import Limits, Refusal
from onnxruntime_ep_amx.serving.metrics import ModelMetrics
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.prefill_lane import Prefill, PrefillLane
from onnxruntime_ep_amx.serving.scheduler import Lane, Scheduler

# Every running reply stalls for a piece of a prompt, so that is smaller than other batches.
_PIECES_IN_A_BATCH = 4


class Prompt(NamedTuple):
    ids: list[int]
    options: Options
    scopes: Scopes


class Progress(NamedTuple):
    choice: int  # Which of the request's prompts it answers.
    delta: Delta
    new_tokens: int


class Job:
    """One request's prompts, and what has been made of them and not yet read."""

    def __init__(self, prompts: Sequence[Prompt], count: Callable[[Progress], None]) -> None:
        """`count` is told of all progress as it is made, and may refuse to hold it."""
        self.count = count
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


@dataclass(eq=False)
class _Place:
    """A prompt that has joined. It is in the prefill lane, then ready, and then has a reply."""

    job: Job
    choice: int
    prompt: Prompt
    prefill: Prefill | None = None
    reply: Reply | None = None
    tokens: int = 0


class ReplyLane(Lane):
    def __init__(
        self, served: ServedModel, limits: Limits, scheduler: Scheduler, metrics: ModelMetrics
    ) -> None:
        self._served, self._most_replies = served, limits.max_replies
        self._scheduler, self._metrics = scheduler, metrics
        self._piece = piece = max(limits.batch_tokens // _PIECES_IN_A_BATCH, 1)
        model = cast(LanguageModel, served.model)
        self._engine = Engine(model, prefill_tokens=piece, step_replies=limits.max_replies)
        self._prefills = PrefillLane(served, piece, scheduler, self._long_tokens)
        self._jobs: deque[Job] = deque()  # Those with a prompt that has not joined.
        self._places: list[_Place] = []

    @property
    def has_work(self) -> bool:
        return self._next_to_join() is not None or any(not its.prefill for its in self._places)

    def add(self, job: Job) -> None:
        self._jobs.append(job)
        self._scheduler.wake(self)

    def drop(self, job: Job) -> None:
        """A step may be under way, so its running replies leave before the next."""
        job.is_dropped = True
        if job in self._jobs:
            self._jobs.remove(job)
        for place in self._places:
            if place.job is job and place.prefill:
                self._prefills.drop(place.prefill)
                place.prefill = None

    async def take_turn(self) -> None:
        for place in [place for place in self._places if place.job.is_dropped]:
            self._places.remove(place)
            if place.reply:
                self._engine.cancel(place.reply)
        while job := self._next_to_join():
            self._join(job)
        running = [place for place in self._places if not place.prefill]
        if not running:
            return
        try:
            with self._metrics.batch_seconds.time():
                deltas, failures = await self._scheduler.run(self, self._step, running)
        except Exception as error:  # No prompt is at fault, as each has been checked.
            for place in running:
                self._fail(place.job, error)
            return
        self._metrics.batch_size.observe(min(len(running), self._most_replies))
        by_reply = {place.reply: place for place in running}
        for delta in deltas:
            self._deliver(by_reply[delta.reply], delta)
        for reply, failure in failures.items():
            self._fail(by_reply[reply].job, failure)

    def _next_to_join(self) -> Job | None:
        """Requests take turns at free places. One with less than its share waits for none."""
        if not self._jobs or len(self._places) < self._most_replies:
            return next(iter(self._jobs), None)
        held = Counter(place.job for place in self._places)
        share = max(self._most_replies // len({*held, *self._jobs}), 1)
        return next((job for job in self._jobs if held[job] < share), None)

    def _join(self, job: Job) -> None:
        place = _Place(job, *job.waiting.popleft())
        self._places.append(place)
        self._jobs.remove(job)
        if job.waiting:
            self._jobs.append(job)
        if place.choice == 0:
            self._metrics.queue_seconds.observe(time.perf_counter() - job.queued_at)
        ids, _, scopes = place.prompt
        self._metrics.input_tokens.inc(len(ids))
        if len(ids) > self._piece:
            place.prefill = Prefill(with_scopes(ids, scopes), partial(self._make_ready, place))
            self._prefills.add(place.prefill)

    def _make_ready(self, place: _Place) -> None:
        place.prefill = None
        self._scheduler.wake(self)

    def _long_tokens(self) -> int:
        """What the replies take of the cache, but for those that are quickly computed again."""
        lengths = (len(its.prompt.ids) + its.tokens for its in self._places if not its.prefill)
        return sum(length for length in lengths if length > self._piece)

    def _step(self, running: list[_Place]) -> tuple[list[Delta], dict[Reply, Exception]]:
        """On a thread, since even adding a prompt takes time for each of its tokens."""
        self._served.check_health()
        for place in running:
            place.reply = place.reply or self._engine.add(*place.prompt, group=place.job)
        failures: dict[Reply, Exception] = {}
        return self._engine.step(on_failure=failures.__setitem__), failures

    def _deliver(self, place: _Place, delta: Delta) -> None:
        if place.choice == place.tokens == 0:
            waited = time.perf_counter() - place.job.queued_at
            self._metrics.first_token_seconds.observe(waited)
        new_tokens = delta.reply.completion_tokens - place.tokens
        place.tokens += new_tokens
        self._metrics.generated_tokens.inc(new_tokens)
        if delta.finish_reason:
            self._places.remove(place)
            self._served.sharing.note_reply(place.prompt.ids, place.prompt.scopes, delta.reply.text)
        if place.job.is_dropped:
            return
        progress = Progress(place.choice, delta, new_tokens)
        try:
            place.job.count(progress)
        except Refusal as refusal:
            self._fail(place.job, refusal)
        else:
            place.job.unread.put_nowait(progress)

    def _fail(self, job: Job, error: Exception) -> None:
        job.unread.put_nowait(error)
        self.drop(job)
