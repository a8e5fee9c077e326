"""Time this build against itself on one thread, or against another checkout's build.

The other checkout must have been built, and have made the same models, as this command does there.
ORT_AMX_ISA picks the back end of both.
"""

import argparse
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from bench import ROOT
from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import calls_in_a_turn, interleave, time_turn
from bench.inputs.models import TITLES, Models
from bench.inputs.workloads import WORKLOADS, Batch, Workload
from bench.kernels.shares import LIBRARY

CALLS = WORKLOADS | {"many": Workload("64 texts of 16 tokens", (16,) * 64)}


class Build(NamedTuple):
    library: Path
    graph: Path
    threads: int

    def of(self, checkout: Path) -> "Build":
        library, graph = (checkout / path.relative_to(ROOT) for path in (LIBRARY, self.graph))
        for path in (library, graph):
            if not path.is_file():
                raise SystemExit(f"There is no file {path}.")
        return Build(library, graph, self.threads)


def race(
    builds: Mapping[Build, PausedProcess], models: Models, workload: Workload, rounds: int
) -> list[str]:
    """A row of a table: the first build's time, and its speed over each other's."""
    draw = partial(workload.draw, np.random.default_rng(), models.texts())
    first_times = [process.call(time_batches, it, [draw()] * 2) for it, process in builds.items()]
    calls = calls_in_a_turn(min(first_times))
    turns = {it: partial(process.call, time_batches, it) for it, process in builds.items()}
    timings = interleave(turns, lambda: [draw() for _ in range(calls)], rounds=rounds)
    ours, *others = timings.values()
    leads = (str(Ratio.of(other.seconds, ours.seconds)) for other in others)
    return [TITLES[models.name], workload.title, f"{ours.median * 1e3:,.2f}", *leads]


# These run in child processes.


@cache
def open_session(build: Build) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = build.threads
    options.enable_mem_pattern = False
    options.register_custom_ops_library(str(build.library))
    return ort.InferenceSession(build.graph, options)


def time_batches(build: Build, batches: list[Batch]) -> float:
    session = open_session(build)
    names = [value.name for value in session.get_inputs()]
    feeds = [{name: it.get(name, 0 * it["input_ids"]) for name in names} for it in batches]
    return time_turn(partial(session.run, None), feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--models", nargs="+", choices=TITLES, default=["minilm", "bert-base"])
    parser.add_argument("--workloads", nargs="+", choices=CALLS, default=["16", "512", "many"])
    parser.add_argument("--weights", choices=["bf16", "int8"], default="bf16")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    machine.pin_to_cores()
    rows = []
    for models in map(Models, arguments.models):
        this = Build(LIBRARY, models.our_graph(arguments.weights), machine.THREADS)
        rivals = {"Over one thread": this._replace(threads=1)}
        if arguments.against:
            other = this.of(arguments.against.resolve())
            rivals = {
                "Over the other build": other,
                "Over this one on the other's export": this._replace(graph=other.graph),
            }
        with ExitStack() as stack:
            builds = {
                build: stack.enter_context(PausedProcess(str(build.library)))
                for build in (this, *rivals.values())
            }
            rows += [race(builds, models, CALLS[x], arguments.rounds) for x in arguments.workloads]
    print_table(machine.setting(), ["Model", "Work", "ms", *rivals], rows, names=2)
