"""How fast the timed threads can read memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.harness import native
from bench.harness.machine import THREADS

BYTES = 2**30  # Far past any cache. NumPy asks for huge pages.


class Bandwidth:
    def __init__(self) -> None:
        self._read = native.load(Path(__file__).with_suffix(".cc")).read_memory
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t]
        self._parts = np.ones((THREADS, BYTES // THREADS), np.uint8)
        # Which is fastest depends on the core's prefetchers.
        self._streams = min((1, 2, 4, 8), key=lambda n: min(self._time(n) for _ in range(3)))

    def time(self) -> float:
        """The seconds that one byte takes."""
        return self._time(self._streams)

    def _time(self, streams: int) -> float:
        with ThreadPoolExecutor(THREADS) as pool:
            start = time.perf_counter()
            list(pool.map(lambda x: self._read(x.ctypes.data, x.size, streams), self._parts))
            return (time.perf_counter() - start) / BYTES
