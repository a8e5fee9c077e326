"""What all requests share, and one request's claim on it."""

import asyncio
from bisect import bisect
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.serving.batch_lane import BatchQueue
from onnxruntime_ep_amx.serving.limits import (
    REPEATED_BODIES,
    Limits,
    Refusal,
    overloaded,
    too_large,
)
from onnxruntime_ep_amx.serving.metrics import Metrics
from onnxruntime_ep_amx.serving.models import ServedModel, choose_model
from onnxruntime_ep_amx.serving.reply_lane import Job, Progress, Prompt, ReplyLane
from onnxruntime_ep_amx.serving.scheduler import Scheduler
from onnxruntime_ep_amx.tasks.base.rounds import NUMBER_BYTES
from onnxruntime_ep_amx.tasks.base.task import AnyTask, OptionsT, Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, TextError

Result = TypeVar("Result")
Encode = Callable[[Sequence[Input]], list[Encoded]]

# Long requests take turns at the tokenizer too, and one that is past a limit stops early.
_TEXTS_IN_A_TURN = 32
# One text of this size is tokenized in about the time that handing it to a thread would take.
_SMALL_BODY_BYTES = 1024
# Bodies below, between and above these sizes have a thread each: none waits for a far larger.
_BODY_SIZES = (1 << 15, 1 << 19)
_STEP_BYTES = 448  # What a step adds to a reply, and again each token's log-probabilities.


class Service:
    def __init__(self, models: Sequence[ServedModel], limits: Limits) -> None:
        self.models, self.limits = models, limits
        self.metrics = Metrics({each.name: each.model.cache for each in models})
        self.open_requests = self.queued_tokens = self.queued_bytes = 0
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        self.metrics.queued_tokens.set_function(lambda: self.queued_tokens)
        self.metrics.queued_bytes.set_function(lambda: self.queued_bytes)
        self.text_threads = [ThreadPoolExecutor(1, "amx-texts") for _ in (0, *_BODY_SIZES)]
        # As many as are needed, so that no schema waits for another to be compiled.
        self.grammar_threads = ThreadPoolExecutor(limits.max_requests, "amx-grammars")
        scheduler, by_model = Scheduler(), self.metrics.by_model
        self.batch_queues = {
            each: BatchQueue(each, limits.batch_tokens, scheduler, by_model[each.name])
            for each in models
        }
        self.reply_lanes = {
            each: ReplyLane(each, limits, scheduler, by_model[each.name])
            for each in models
            if isinstance(each.model, LanguageModel)
        }


class Call(ExitStack):
    """A request, as a route sees it. What it holds is given back when its reply has been sent."""

    def __init__(self, service: Service, path_params: Mapping[str, str]) -> None:
        super().__init__()
        self.service, self.path_params = service, path_params
        self.body: dict[str, Any] = {}
        self.body_bytes = 0
        self.tokens = self._bytes = 0
        self.headers: dict[str, str] = {}  # For the reply.
        self._texts = 1
        self.callback(lambda: self.hold_bytes(-self._bytes))

    def admit(self) -> None:
        service = self.service
        if service.open_requests >= service.limits.max_requests:
            raise overloaded(f"it has {service.open_requests:,} requests (max_requests)")
        service.open_requests += 1
        self.callback(self._leave)

    def model(self, name: str | None, tasks: Collection[str]) -> ServedModel:
        name = self.path_params.get("served_model") or name or None
        return choose_model(self.service.models, name, tasks)

    async def compute(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Does work that grows with the request, off the event loop unless the request is small."""
        if self._texts == 1 and self.body_bytes <= _SMALL_BODY_BYTES:
            return function(*arguments)
        thread = self.service.text_threads[bisect(_BODY_SIZES, self.body_bytes)]
        return await asyncio.get_running_loop().run_in_executor(thread, function, *arguments)

    def expect(self, texts: int, *repeated: object) -> None:
        """Checks the request's size. Each of `repeated` goes with every text."""
        limits = self.service.limits
        if not texts:
            raise Refusal(HTTPStatus.BAD_REQUEST, "The request holds no texts")
        if texts > limits.max_texts:
            raise too_large(f"{texts:,} texts are more than {limits.max_texts:,} (max_texts)")
        most = REPEATED_BODIES * limits.max_body_bytes
        if texts * sum(len(str(each)) for each in repeated if each) > most:
            raise too_large(
                f"Counted once for each text, the query and instruction exceed {most:,} characters"
            )
        self._texts = texts

    async def encode(self, inputs: Sequence[Input], encode: Encode) -> list[Encoded]:
        """Tokenizes, and takes the tokens' room in the queue."""
        rows: list[Encoded] = []
        for first in range(0, len(inputs), _TEXTS_IN_A_TURN):
            try:
                some = await self.compute(encode, inputs[first : first + _TEXTS_IN_A_TURN])
            except TextError as error:
                raise AmxError(f"Input {first + error.index}: {error}") from error
            self.reserve(sum(len(row.ids) for row in some))
            rows += some
        if spelling := sum(row.spells_special for row in rows):
            self.headers["X-Special-Token-Texts"] = str(spelling)
        return rows

    async def complete(
        self,
        served: ServedModel,
        task: Task[OptionsT, Result],
        inputs: Sequence[Encoded],
        options: OptionsT,
    ) -> Result:
        """The task's results. The request holds room for them, and for its largest round."""
        computation, outputs = task.start(inputs, options), None
        kept = held = 0  # The bytes that are reserved for results, and for a round's outputs.
        while True:
            if task.is_windowed(options) or task.DIGESTS_OUTPUTS:
                rows = await self.compute(computation.advance, outputs)
            else:
                rows = computation.advance(outputs)
            self.reserve_bytes(computation.usage.result_bytes - kept)
            kept = computation.usage.result_bytes
            if rows is None:
                return computation.results
            tokens = sum(len(row.ids) + task.extra_tokens for row in rows)
            self.reserve(max(tokens - self.tokens, 0))
            each = 4 if task.model.per_token or task.DIGESTS_OUTPUTS else NUMBER_BYTES
            size = each * task.width * (tokens if task.model.per_token else len(rows))
            self.reserve_bytes(max(size - held, 0))
            outputs, held = await self._run(served, task, rows), max(size, held)

    def note_truncated(self, served: ServedModel, texts: int) -> None:
        self.headers["X-Truncated-Texts"] = str(texts)
        self.service.metrics.by_model[served.name].truncated_texts.inc(texts)

    async def _run(
        self, served: ServedModel, task: AnyTask, rows: Sequence[Encoded]
    ) -> list[Floats]:
        """Each row's output, once all have had their turn."""
        if cut := sum(row.truncated for row in rows):
            self.note_truncated(served, cut)
        queue = self.service.batch_queues[served]
        outputs = await queue.run(await self.compute(queue.plan, task, rows))
        if not np.isfinite(np.concatenate(outputs)).all():  # JSON has no such numbers.
            raise RunError("The model gave a number that is not finite")
        return outputs

    async def generate(
        self, served: ServedModel, prompts: Sequence[Prompt]
    ) -> AsyncIterator[Progress]:
        """The replies, step by step. What is left of them when the call ends is dropped."""
        lane, job = self.service.reply_lanes[served], Job(prompts, self._count)
        self.callback(lane.drop, job)
        lane.add(job)
        async for progress in job.progress():
            self.hold_bytes(-_unread_bytes(progress))
            yield progress

    def reserve(self, tokens: int) -> None:
        service, most = self.service, self.service.limits.max_queued_tokens
        if self.tokens + tokens > most:
            raise too_large(f"The request has more than {most:,} tokens (max_queued_tokens)")
        if service.queued_tokens + tokens > most:
            raise overloaded(f"it has {service.queued_tokens:,} tokens (max_queued_tokens)")
        self._hold(tokens)

    def reserve_bytes(self, size: int) -> None:
        service, most = self.service, self.service.limits.max_queued_bytes
        if self._bytes + size > most:
            raise too_large(f"The request takes more than {most:,} bytes (max_queued_bytes)")
        if service.queued_bytes + size > most:
            raise overloaded(f"it holds {service.queued_bytes:,} bytes (max_queued_bytes)")
        self.hold_bytes(size)

    def hold_bytes(self, size: int) -> None:
        """Others may be refused for them, but not this request."""
        self._bytes += size
        self.service.queued_bytes += size

    def hold_reply(self, size: int) -> None:
        """From here on the request holds nothing else, however long its client takes to read."""
        self.body = {}
        self.hold_bytes(size - self._bytes)

    def _count(self, progress: Progress) -> None:
        """A reply under way ends only if there is no room, and it holds more than its share."""
        limits, size = self.service.limits, _unread_bytes(progress)
        self._hold(progress.new_tokens)
        is_modest = self._bytes + size <= limits.max_queued_bytes // limits.max_requests
        (self.hold_bytes if is_modest else self.reserve_bytes)(size)

    def _hold(self, tokens: int) -> None:
        self.tokens += tokens
        self.service.queued_tokens += tokens

    def _leave(self) -> None:
        self.service.open_requests -= 1
        self.service.queued_tokens -= self.tokens


def _unread_bytes(progress: Progress) -> int:
    return _STEP_BYTES * (1 + len(progress.delta.tokens))
