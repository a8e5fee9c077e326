"""Child processes, which give each job its own thread pools and its own peak of memory."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import ParamSpec, Self, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1


def new_process() -> ProcessPoolExecutor:
    """One fresh interpreter, which never outlives this one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), die_with_parent)


def in_new_process(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    with new_process() as process:
        return process.submit(function, *args, **kwargs).result()


class PausedProcess:
    """A process that is stopped between calls.

    So its threads may spin while it works, and take no time from the others while it waits.
    """

    def __init__(self, title: str) -> None:
        self.title = title
        self._process = new_process()
        self._pid = self._process.submit(os.getpid).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self._process.shutdown()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        self._signal(signal.SIGCONT)
        try:
            return self._process.submit(function, *arguments).result()
        except BrokenExecutor:
            raise SystemExit(f"The process of {self.title} died. Did memory run out?") from None
        finally:
            self._signal(signal.SIGSTOP)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, number)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
