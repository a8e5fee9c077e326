"""Child processes, which give each job its own thread pools and its own peak of memory."""

import ctypes
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PR_SET_PDEATHSIG = 1


def new_process() -> ProcessPoolExecutor:
    """One fresh interpreter, which never outlives this one."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _die_with_parent)


def in_new_process(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    with new_process() as process:
        return process.submit(function, *args, **kwargs).result()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
