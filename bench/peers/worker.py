"""An engine in a process of its own."""

import importlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.timing import time_turn
from bench.inputs.workloads import Batch
from bench.peers.engines import Engine, Output, Run

Request = list[Batch]  # One piece of work, in as many calls as it is sent in.


class Worker(PausedProcess):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.title)
        self.engine = engine

    def load(self, model: Path) -> float:
        """Load the model, and return the seconds that it took."""
        return self.call(_load, self.engine.library, self.engine.load, model)

    def run(self, request: Request) -> tuple[Output, float]:
        """The outputs, and the seconds that they took."""
        return self.call(_run, request)

    def time(self, requests: list[Request]) -> float:
        """The seconds of one request, in a turn of these."""
        return self.call(time_turn, _answer, requests)

    def peak_bytes(self) -> int:
        return self.call(machine.peak_bytes)


# The child's side.

_loaded: Run


def _load(library: str, load: Callable[[Path], Run], model: Path) -> float:
    global _loaded
    importlib.import_module(library)
    start = time.perf_counter()
    _loaded = load(model)
    return time.perf_counter() - start


def _answer(request: Request) -> list[Output]:
    return [_loaded(batch) for batch in request]


def _run(request: Request) -> tuple[Output, float]:
    start = time.perf_counter()
    outputs = _answer(request)
    seconds = time.perf_counter() - start
    return np.concatenate(outputs), seconds
