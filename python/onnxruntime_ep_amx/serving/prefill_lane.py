"""Long prompts are computed into the cache here, so that no reply's step has to wait for them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.scheduler import Lane, Scheduler


@dataclass(eq=False)
class Prefill:
    ids: list[int]  # With their scopes.
    then: Callable[[], None]
    computed: int = 0


class PrefillLane(Lane):
    """The oldest prompt and the one nearest its end take turns, a piece each.

    It only saves others' time. A prompt that it cannot finish is passed on, and read in steps.
    """

    def __init__(
        self, served: ServedModel, piece: int, scheduler: Scheduler, held: Callable[[], int]
    ) -> None:
        """`held` tells how much of the cache the running replies need."""
        self._served, self._piece, self._scheduler, self._held = served, piece, scheduler, held
        self._prefills: list[Prefill] = []
        self._last: Prefill | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._prefills)

    def add(self, prefill: Prefill) -> None:
        self._prefills.append(prefill)
        self._pass_on_if_short(prefill)
        self._scheduler.wake(self)

    def drop(self, prefill: Prefill) -> None:
        with suppress(ValueError):
            self._prefills.remove(prefill)

    async def take_turn(self) -> None:
        room = self._served.model.cache.capacity - self._held()
        prefill = self._last = self._choose(room)
        self._pass_on_if_short(prefill)
        if len(prefill.ids) > room:
            self._pass_on(prefill)
        if prefill not in self._prefills:
            return
        prefill.computed += self._piece
        try:
            await self._scheduler.run(self, self._compute, prefill.ids[: prefill.computed])
        except Exception:  # It will fail again in a step, and be reported there.
            self._pass_on(prefill)
        else:
            self._pass_on_if_short(prefill)

    def _choose(self, room: int) -> Prefill:
        oldest, *others = self._prefills
        # They must not evict each other, while the oldest goes on growing at the same pace.
        fitting = (
            each
            for each in others
            if len(each.ids) + min(len(oldest.ids), oldest.computed + len(each.ids)) <= room
        )
        if self._last is not oldest:
            return oldest
        return min(fitting, key=lambda each: len(each.ids) - each.computed, default=oldest)

    def _compute(self, ids: list[int]) -> None:
        self._served.check_health()
        next(self._served.model.next_token_logits([LogitsRow(ids, 0)], Keep.ALL))

    def _pass_on_if_short(self, prefill: Prefill) -> None:
        prefill.computed = max(prefill.computed, self._served.model.cache.cached(prefill.ids))
        if len(prefill.ids) - prefill.computed <= self._piece:
            self._pass_on(prefill)

    def _pass_on(self, prefill: Prefill) -> None:
        if prefill in self._prefills:
            self._prefills.remove(prefill)
            prefill.then()
