"""SIGTERM, which ends the process within a stated time whatever it is doing."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from onnxruntime_ep_amx.messages import log

_SECONDS_TO_LOG = 0.1


def limit_shutdown(seconds: float) -> Callable[[], None]:
    """Gives a function that starts the countdown, for a handler of signals to call.

    Until one is installed there is no work to finish, and SIGTERM exits at once. Without any
    handler, a container's first process would ignore it.
    """
    has_begun = threading.Event()

    def after(delay: float, action: Callable[[], object]) -> None:
        has_begun.wait()
        time.sleep(max(delay, 0))
        action()

    def exit_at_once(*_: object) -> None:
        has_begun.set()
        sys.exit()

    warning = f"Work that is left after {seconds:g} s is dropped (--shutdown-seconds)"
    # An ordinary exit would wait for a run to end, and the log may be a pipe that is full.
    for delay, action in (
        (seconds - _SECONDS_TO_LOG, partial(log.warning, warning)),
        (seconds, partial(os._exit, 1)),
    ):
        threading.Thread(target=after, args=(delay, action), daemon=True).start()
    signal.signal(signal.SIGTERM, exit_at_once)
    return has_begun.set
