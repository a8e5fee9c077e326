"""Scoring a job's windows on a Ray cluster. Only this machine needs the input and output files."""

import dataclasses
import functools
import logging
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.tasks.base.task import AnyTask

try:
    import ray
    from ray.exceptions import RayError
except ImportError as error:
    raise AmxError("--ray needs Ray: pip install 'onnxruntime-ep-amx[ray]'") from error


def score_on_ray(scoring: Scoring, address: str, windows: Iterable[list[Row]]) -> Iterator[Scored]:
    """One task a window. Ray runs a task again if its worker dies."""
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise AmxError(f"Cannot reach Ray at {address}: {error}") from error
    try:
        threads = scoring.settings.threads or 1
        largest = max(node["Resources"].get("CPU", 0) for node in ray.nodes())  # type: ignore[no-untyped-call]
        if 0 < largest < threads:  # Such a task would wait for ever.
            raise AmxError(f"--threads is {threads}, and no Ray node has over {largest:g} CPUs")
        settings = dataclasses.replace(scoring.settings, threads=threads)
        scoring = dataclasses.replace(scoring, folder=scoring.folder.resolve(), settings=settings)
        task = ray.remote(_score).options(num_cpus=threads)
        running: deque[tuple[list[Row], Any]] = deque()
        for rows in windows:
            if rows:
                texts_only = [Row(row.texts, place=row.place) for row in rows]
                running.append((rows, task.remote(scoring, texts_only)))
            # Two windows a worker, so that none waits while results are written in order.
            ahead = 2 * ray.cluster_resources().get("CPU", 1) / threads if rows else 0
            while len(running) > ahead:
                yield _finish(*running.popleft())
        while running:
            yield _finish(*running.popleft())
    except RayError as error:
        raise RunError(f"A Ray worker failed: {getattr(error, 'cause', error)}") from error
    finally:
        ray.shutdown()


def _finish(rows: list[Row], pending: Any) -> Scored:
    scored: Scored = ray.get(pending)
    return scored._replace(rows=rows)


def _score(scoring: Scoring, rows: list[Row]) -> Scored:
    task = _open(scoring)
    return scoring.score(task, rows, scoring.encode(task, rows))._replace(rows=[])


@functools.lru_cache(maxsize=1)
def _open(scoring: Scoring) -> AnyTask:
    return scoring.open()
