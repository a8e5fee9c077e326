"""Measure what we cost besides time per request: export, start-up, and memory as it grows.

Each figure comes from a new process, and from a raw session with ONNX Runtime's default options.
"""

import argparse
import importlib
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.harness import machine
from bench.harness.processes import in_new_process
from bench.harness.tables import print_table
from bench.inputs.models import FULL_SIZE, SHAPES, Models, export
from bench.inputs.workloads import WORKLOADS, Workload
from bench.peers.engines import Run, load_onnxruntime
from onnxruntime_ep_amx import _native

LENGTHS = (640, 1280, 2560, 5120)
BATCH_SIZES = (80, 160, 320, 640)
SHORT_TEXT = 16
RUNS = 10_000
SESSIONS = 200
READINGS = 5


@dataclass(frozen=True)
class FirstCall:
    open_seconds: float
    run_seconds: float
    peak_bytes: int
    private_bytes: int  # The peak without the mapped weights and libraries.


def start_up(models: Models) -> None:
    with tempfile.TemporaryDirectory(dir=models.checkpoint().parent) as scratch:
        folder = Path(scratch, "model")
        export_seconds, export_bytes = in_new_process(_export, folder, models.checkpoint())
        call = in_new_process(_first_call, folder / "model.onnx", WORKLOADS["512"], models)
    figures = [
        ("Export, s", export_seconds),
        ("Export, peak GB", export_bytes / 1e9),
        ("Opening a session, s", call.open_seconds),
        ("512 tokens, peak GB", call.peak_bytes / 1e9),
    ]
    print_table(
        f"Export and start-up, {models.name} shape",
        ["Figure", "Measured"],
        ([name, f"{value:.2f}"] for name, value in figures),
    )


def pickled(models: Models) -> None:
    rows = []
    checkpoints = {
        "model.safetensors": models.checkpoint(),
        "pytorch_model.bin": models.pickled(),
    }
    for name, checkpoint in checkpoints.items():
        with tempfile.TemporaryDirectory(dir=models.folder) as scratch:
            _, peak = in_new_process(_export, Path(scratch, "model"), checkpoint)
        rows.append([name, f"{peak / 1e6:,.0f}"])
    print_table(f"Export by kind of file, {models.name} shape", ["Weights", "Peak, MB"], rows)


def lengths(models: Models) -> None:
    _growth(models, [Workload(f"One text of {n:,} tokens", (n,)) for n in LENGTHS])


def batches(models: Models) -> None:
    _growth(
        models,
        [Workload(f"{n} texts of {SHORT_TEXT} tokens", (SHORT_TEXT,) * n) for n in BATCH_SIZES],
    )


def runs(models: Models) -> None:
    _flatness(models, "Runs of varied shapes", RUNS, reopen=False)


def sessions(models: Models) -> None:
    _flatness(models, "Sessions opened, run and closed", SESSIONS, reopen=True)


def _growth(models: Models, workloads: list[Workload]) -> None:
    """Growth is linear if each added token costs the same, however many came before it."""
    calls = [in_new_process(_first_call, models.our_graph(), x, models) for x in workloads]
    slopes = np.diff([x.private_bytes for x in calls]) / np.diff([x.tokens for x in workloads])
    print_table(
        f"Memory of one call, {models.name} shape",
        ["Call", "Time, s", "Peak, MB", "Of it private, MB", "Private kB per added token"],
        (
            [
                workload.title,
                f"{call.run_seconds:.2f}",
                f"{call.peak_bytes / 1e6:,.0f}",
                f"{call.private_bytes / 1e6:,.0f}",
                slope,
            ]
            for workload, call, slope in zip(
                workloads, calls, ["", *(f"{x / 1e3:.1f}" for x in slopes)], strict=True
            )
        ),
    )


def _flatness(models: Models, what: str, count: int, reopen: bool) -> None:
    # A leak comes with each call whatever the model's size, and shows best beside a small one.
    tiny = Models("tiny", models.cache)
    readings = in_new_process(_repeat, tiny.our_graph(), count, reopen, tiny)
    print_table(
        "Memory over time, tiny shape",
        [what, "Resident, MB"],
        ([f"{done:,}", f"{size / 1e6:.1f}"] for done, size in readings.items()),
    )


# These run in the child processes.


def _open(graph: Path) -> Run:
    return load_onnxruntime(graph, ours=True, threads=0)


def _export(folder: Path, checkpoint: Path) -> tuple[float, int]:
    start = time.perf_counter()
    export(folder, checkpoint)
    return time.perf_counter() - start, machine.peak_bytes()


def _first_call(graph: Path, workload: Workload, models: Models) -> FirstCall:
    batch = workload.draw(np.random.default_rng(0), models.vocab_size)
    importlib.import_module("onnxruntime")
    start = time.perf_counter()
    run = _open(graph)
    opened = time.perf_counter()
    run(batch)
    done = time.perf_counter()
    peak = machine.peak_bytes()
    return FirstCall(opened - start, done - opened, peak, peak - machine.mapped_bytes())


def _repeat(graph: Path, count: int, reopen: bool, models: Models) -> dict[int, int]:
    """The resident bytes at even steps through `count` calls, each of 1 to 8 ragged texts."""
    random = np.random.default_rng(0)
    readings = {}
    run = _open(graph)
    for done in range(1, count + 1):
        if reopen:
            run = _open(graph)
        workload = Workload("", tuple(random.integers(1, 129, random.integers(1, 9))))
        run(workload.draw(random, models.vocab_size))
        if done % (count // READINGS) == 0:
            readings[done] = machine.resident_bytes()
    return readings


PARTS: dict[str, Callable[[Models], None]] = {
    "start-up": start_up,
    "pickled": pickled,
    "lengths": lengths,
    "batches": batches,
    "runs": runs,
    "sessions": sessions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=FULL_SIZE)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    cpus = len(os.sched_getaffinity(0))
    print(f"{cpus} CPUs of {machine.cpu_name()}, {_native.selected_isa()} back end")
    for part in arguments.parts:
        PARTS[part](Models(arguments.shape))
