"""Pauses or cancels a fused model's run from another thread. It changes no bit of the result."""

import ctypes
import enum
import functools

from onnxruntime_ep_amx.running.runtime import get_library_path


class State(enum.IntEnum):
    OPEN = 0
    CLOSED = 1  # The run sleeps after its current tasks, and leaves the session's threads free.
    CANCELLED = 2  # The run fails after its current tasks.


class Gate:
    """Governs the runs of the thread that makes it, and must not outlive that thread."""

    def __init__(self) -> None:
        self._address = ctypes.c_void_p(_library().AmxGateOfThread())

    def set(self, state: State) -> None:
        _library().AmxGateSet(self._address, state)


@functools.cache
def _library() -> ctypes.PyDLL:
    library = ctypes.PyDLL(get_library_path())
    library.AmxGateOfThread.restype, library.AmxGateSet.restype = ctypes.c_void_p, None
    return library
