"""An engine in a process of its own, which is stopped between calls.

So each engine keeps its own policy of spinning while it works, and takes no time from the others
while it waits.
"""

import contextlib
import importlib
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from bench import machine
from bench.engines import Engine, Logits, Run
from bench.processes import new_process
from bench.workloads import Batch

Result = TypeVar("Result")


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._process = new_process()
        self._pid = self._process.submit(os.getpid).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self._process.shutdown()

    def load(self, model: Path) -> float:
        """Load the model, and return the seconds that it took."""
        return self._call(_load, self.engine.library, self.engine.load, model)

    def run(self, batches: list[Batch]) -> tuple[Logits, float]:
        """The logits of all the batches, and the seconds that they took."""
        return self._call(_run, batches)

    def peak_bytes(self) -> int:
        return self._call(machine.peak_bytes)

    def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        self._signal(signal.SIGCONT)
        try:
            return self._process.submit(function, *arguments).result()
        except BrokenExecutor:
            raise SystemExit(
                f"The process of {self.engine.title} died. If memory ran out, pick fewer --engines."
            ) from None
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)


# The child's side.

_loaded: Run


def _load(library: str, load: Callable[[Path], Run], model: Path) -> float:
    global _loaded
    importlib.import_module(library)
    start = time.perf_counter()
    _loaded = load(model)
    return time.perf_counter() - start


def _run(batches: list[Batch]) -> tuple[Logits, float]:
    start = time.perf_counter()
    logits = [_loaded(batch) for batch in batches]
    seconds = time.perf_counter() - start
    return np.concatenate(logits), seconds
