"""The key-value cache that a model owns. It lives in the operators' library; see docs/cache.md."""

import ctypes
import enum
import functools
import weakref
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.resources import memory_limit
from onnxruntime_ep_amx.running.runtime import get_library_path

_MOST_MB = 2**24


def default_mb(caches: int = 1) -> float:
    """For each of so many caches, which together take at most a quarter of our memory."""
    return min(2048, memory_limit() / 2**20 / 4 / caches)


DEFAULT_MB = default_mb()


class Keep(enum.IntEnum):
    """Which of the tokens that a run computes are kept."""

    REPEATED = 0  # Starts that were seen before.
    NEW = 1  # Long new ones too, on probation.
    ALL = 2  # All, as the rows will come back longer.


class Stats(NamedTuple):
    hit_tokens: int
    missed_tokens: int
    evicted_tokens: int
    overflow_tokens: int  # That found no room under Keep.ALL.
    held_tokens: int
    bytes: int


def keep_for(rows: Sequence[Sequence[int]]) -> Keep:
    """A small call's start may be a policy or a query. Bulk work is not worth copying on spec."""
    return Keep.NEW if len(rows) == 1 or sum(map(len, rows)) <= TOKEN_BUDGET else Keep.REPEATED


class KvCache:
    """Serves the one session that is opened with its `session_config`. Any thread may use it."""

    def __init__(self, megabytes: float) -> None:
        if not 0 <= megabytes <= _MOST_MB:
            raise AmxError(f"kv_cache_mb must be from 0 to {_MOST_MB}, not {megabytes}")
        self._number = ctypes.c_uint64()
        _call("Create", ctypes.c_uint64(int(megabytes * 2**20)), ctypes.byref(self._number))
        # Not at exit, when another thread may still be in a run.
        weakref.finalize(self, _call, "Release", self._number).atexit = False
        self.session_config = {"ep.amx.kv_cache": str(self._number.value)}

    @functools.cached_property
    def capacity(self) -> int:
        """The tokens of one row. It is 0 for a model that cannot use a cache."""
        return self._counters()[0]

    @property
    def room(self) -> int:
        """For all rows together, in the units of `room_for`."""
        return self.capacity + _native.PAGE_TOKENS

    @functools.cached_property
    def rows(self) -> int:
        """How many can grow side by side, however short. Recurrent states may make that few."""
        return self._counters()[1]

    @staticmethod
    def room_for(length: int) -> int:
        """What a growing row takes of the room.

        That is whole pages, one more as its first tokens are kept in fp32, and one to branch off.
        """
        return length + -length % _native.PAGE_TOKENS + 2 * _native.PAGE_TOKENS

    def cached(self, ids: Sequence[int]) -> int:
        """How many of a row's first tokens a run would not compute now. The last one it must."""
        if not self.capacity:
            return 0
        start, found = array("q", ids[:-1]), ctypes.c_uint64()
        address, count = map(ctypes.c_uint64, start.buffer_info())
        _call("Find", self._number, address, count, ctypes.byref(found))
        return found.value

    def stats(self) -> Stats:
        return Stats(*self._counters()[2:])

    @contextmanager
    def run(self, keep: Keep, scoped_ids: NDArray[np.int64] | None = None) -> Iterator[None]:
        """Goes around one run of the session. If that raises, the cache keeps nothing of it.

        `scoped_ids` are the run's input_ids, contiguous and with their scopes.
        """
        ids = (0, 0) if scoped_ids is None else (scoped_ids.ctypes.data, scoped_ids.size)
        succeeded = False
        try:
            _call("BeginRun", self._number, ctypes.c_uint8(keep), *map(ctypes.c_uint64, ids))
            yield
            succeeded = True
        finally:
            _call("EndRun", ctypes.c_bool(succeeded))

    def _counters(self) -> list[int]:
        counters = (ctypes.c_uint64 * (2 + len(Stats._fields)))()
        _call("Stats", self._number, counters)
        return list(counters)


def _call(name: str, *arguments: object) -> None:
    if message := _function(name)(*arguments):
        raise AmxError(message.decode())


@functools.cache
def _function(name: str) -> "ctypes._NamedFuncPointer":
    # PyDLL holds on to the GIL, which would take far longer to get back than these calls last.
    function = ctypes.PyDLL(get_library_path())[f"AmxCache{name}"]
    function.restype = ctypes.c_char_p
    return function
