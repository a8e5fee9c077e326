"""The yardsticks for the servers: libraries with no server, called in a child process."""

import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import onnxruntime_ep_amx as amx
from bench.harness.machine import THREADS
from bench.harness.timing import timed


class Batched(NamedTuple):
    vectors: NDArray[np.float32]
    seconds: float
    cpu_seconds: float


def in_one_call(folder: Path, questions: Sequence[str]) -> Batched:
    embedder = _embedder(folder)
    return _measured(lambda: embedder.encode(questions))


def in_libllama(gguf: Path, size: int, questions: list[str]) -> Batched:
    """Full batches and no HTTP: the most that its server could do for `size` clients."""
    model, starts = _llama(gguf), range(0, len(questions), size)
    return _measured(lambda: np.vstack([model.embed(questions[at : at + size]) for at in starts]))


def one_by_one(folder: Path, questions: Sequence[str]) -> list[float]:
    """Each question's seconds."""
    return [*map(timed(_embedder(folder).encode), questions)]


def _measured(embed: Callable[[], NDArray[np.float32]]) -> Batched:
    start, cpu_start = time.perf_counter(), time.process_time()
    vectors = embed()
    return Batched(vectors, time.perf_counter() - start, time.process_time() - cpu_start)


@functools.cache
def _llama(gguf: Path) -> Any:
    from llama_cpp import Llama

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    return Llama(str(gguf), embedding=True, verbose=False, **threads)


@functools.cache
def _embedder(folder: Path) -> amx.Embedder:
    return amx.Embedder(folder, threads=THREADS)
