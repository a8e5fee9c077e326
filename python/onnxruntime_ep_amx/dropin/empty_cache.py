"""A decoder's fused graph has no key-value cache, so it takes only the runs that need none."""

from collections import UserList
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnxruntime as ort

from onnxruntime_ep_amx.running.sessions import warn_once

Run = Callable[[Any, Any, Any], list[Any]]


class Outputs(UserList[Any]):
    """A run's results, of which some are computed only if they are read."""

    _early: list[Any]  # With None for those.
    _compute: Callable[[], list[Any]]

    @classmethod
    def deferring(cls, early: list[Any], compute: Callable[[], list[Any]]) -> Self:
        outputs = cls.__new__(cls)
        outputs._early, outputs._compute = early, compute
        return outputs

    @cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        pairs = zip(self._early, self._compute(), strict=True)
        return [late if early is None else early for early, late in pairs]

    def __len__(self) -> int:
        return len(self._at_hand())

    def __getitem__(self, index: Any) -> Any:
        found = self._at_hand()[index]
        is_whole = all(x is not None for x in (found if isinstance(index, slice) else [found]))
        return found if is_whole else self.data[index]

    def __copy__(self) -> Self:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self.data,)

    def _at_hand(self) -> list[Any]:
        return self.data if "data" in vars(self) else self._early


class EmptyCacheRuns:
    def __init__(self, name: str, fused: ort.InferenceSession, original: ort.InferenceSession):
        self._name, self._fused = name, fused
        inputs = {x.name for x in fused.get_inputs()}
        self._past = {x.name for x in original.get_inputs()} - inputs
        self._outputs = [x.name for x in original.get_outputs()]
        self._fused_outputs = {x.name for x in fused.get_outputs()}
        # A caller who has read the cache once is generating, and would pay for both graphs.
        self._reads_cache = False

    def run(
        self, original: Run, names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any
    ) -> Any:
        wanted = list(names or self._outputs)
        ours = [name for name in wanted if name in self._fused_outputs]
        needs_cache = ours != wanted and (names or self._reads_cache)
        if needs_cache or not self._is_empty(feeds):
            return original(names, feeds, options)
        try:
            rest = {name: x for name, x in feeds.items() if name not in self._past}
            results = dict(zip(ours, self._fused.run(ours, rest, options), strict=True))
        except Exception as refusal:  # ONNX Runtime's errors share no narrower base.
            outputs = original(names, feeds, options)
            warn_once(
                f"The fused form of {self._name} refused a run, so the original ran it on stock "
                f"ONNX Runtime: {refusal}"
            )
            return outputs
        early = [results.get(name) for name in wanted]
        if ours == wanted:
            return early
        kept = {name: x.copy() for name, x in feeds.items()}

        def compute() -> list[Any]:
            self._reads_cache = True
            return original(None, kept, options)

        return Outputs.deferring(early, compute)

    def _is_empty(self, feeds: Mapping[str, Any]) -> bool:
        are_arrays = all(isinstance(x, np.ndarray) for x in feeds.values())
        return are_arrays and all(x in feeds and feeds[x].shape[2:3] == (0,) for x in self._past)
