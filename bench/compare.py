"""Time us against ONNX Runtime, OpenVINO and PyTorch, once all have given the same answers.

All engines are loaded at once: on Qwen3-0.6B's shape, allow 16 GB of memory, or 24 GB where the CPU
has bf16. A run of everything writes bench/results/ and the README's chart, and any other run
writes beside its models.
"""

import argparse
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bench import machine, targets
from bench.engines import ENGINES, OURS, OURS_INT8, REFERENCE, Logits
from bench.models import FULL_SIZE, ROOT, SHAPES, Models
from bench.results import EngineResult, Latency, Results, WorkloadResult
from bench.tables import print_comparison
from bench.timing import interleave
from bench.worker import Worker
from bench.workloads import WORKLOADS, Batch, Workload, unpadded_texts
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import notice

# The relative error that still counts as the same model. fp32 differs only in the order of its
# sums. On real weights, one token in a hundred is off by 0.05 in PyTorch's bf16, and by 0.22 in
# int8 with a scale for each row. Unrelated logits are about 1.4 apart.
TOLERANCE = {"fp32": 1e-3, "bf16": 0.05, "int8": 0.25}
PACKAGES = ("onnxruntime-ep-amx", "onnxruntime", "openvino", "torch", "transformers")
FEWEST_ROUNDS = 3


def compare(
    models: Models, engines: Sequence[str], workloads: Sequence[str], rounds: int, seconds: float
) -> Results:
    back_end = _native.selected_isa()
    files = {name: ENGINES[name].model(models) for name in [*engines, REFERENCE]}
    random = np.random.default_rng(0)
    draw = {name: partial(WORKLOADS[name].draw, random, models.vocab_size) for name in workloads}

    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(ENGINES[name])) for name in files}
        notice("Loading the engines")
        load_seconds = {name: worker.load(files[name]) for name, worker in workers.items()}
        notice("Checking their answers")
        errors = check_answers(workers, {name: draw[name]() for name in workloads})
        workers = {name: workers[name] for name in engines}

        measured = {}
        for name in workloads:
            workload = WORKLOADS[name]
            notice(f"Timing: {workload.title}")
            latencies = _time(workers, workload, draw[name], rounds, seconds)
            speedups = targets.speedups(workload, latencies, targets.cpu_kind(back_end))
            measured[name] = WorkloadResult(
                title=workload.title, latencies=latencies, speedups=speedups
            )

        return Results(
            cpu=machine.cpu_name(),
            back_end=back_end,
            threads=machine.THREADS,
            shape=models.shape,
            versions={package: version(package) for package in PACKAGES},
            engines={
                name: EngineResult(
                    title=worker.engine.title,
                    load_seconds=load_seconds[name],
                    peak_bytes=worker.peak_bytes(),
                    error=errors[name],
                )
                for name, worker in workers.items()
            },
            workloads=measured,
        )


def check_answers(workers: Mapping[str, Worker], batches: Mapping[str, Batch]) -> dict[str, float]:
    """Each engine's error over all the batches. Stops at the first that is wrong on any of them."""
    answers: dict[str, list[Logits]] = {name: [] for name in workers}
    for workload, batch in batches.items():
        for name, worker in workers.items():
            answers[name].append(worker.run([batch])[0])
        for name, worker in workers.items():
            error = _error(answers[name][-1:], answers[REFERENCE][-1:])
            allowed = TOLERANCE[worker.engine.precision]
            if not error <= allowed:  # NaN fails too.
                raise SystemExit(
                    f"{worker.engine.title} disagrees with transformers in fp32 on workload "
                    f"{workload}: its relative error is {error:.2g}, and {allowed} is allowed."
                )
    return {name: _error(logits, answers[REFERENCE]) for name, logits in answers.items()}


def _error(logits: list[Logits], reference: list[Logits]) -> float:
    expected = np.concatenate(reference)
    return float(np.linalg.norm(np.concatenate(logits) - expected) / np.linalg.norm(expected))


def _time(
    workers: Mapping[str, Worker],
    workload: Workload,
    draw: Callable[[], Batch],
    rounds: int,
    seconds: float,
) -> list[Latency]:
    def run(name: str, one_at_a_time: bool, batch: Batch) -> float:
        return workers[name].run(unpadded_texts(batch) if one_at_a_time else [batch])[1]

    # The check of the answers has warmed up every engine on this workload, as one batch.
    contenders = {(name, False): partial(run, name, False) for name in workers}
    if workload.tokens < workload.padded_tokens:
        for name in workers:
            if name not in (OURS, OURS_INT8):
                contenders[name, True] = partial(run, name, True)
                run(name, True, draw())

    timings = interleave(contenders, draw, rounds=rounds, seconds=seconds)
    return [
        Latency(
            engine=name,
            one_at_a_time=one_at_a_time,
            median=timing.median,
            p95=timing.p95,
            tokens_per_second=workload.tokens / timing.median,
            seconds=timing.seconds,
        )
        for (name, one_at_a_time), timing in timings.items()
    ]


def _save(results: Results, json_path: Path, chart_path: Path) -> None:
    # Imported late, since every worker imports this module and is charged for its memory.
    from bench.chart import draw_chart

    json_path.parent.mkdir(exist_ok=True)
    json_path.write_text(json.dumps(results, indent=1) + "\n")
    draw_chart(results, chart_path)
    notice(f"Wrote {json_path} and {chart_path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=FULL_SIZE)
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=[name for name, engine in ENGINES.items() if engine.by_default],
        metavar="ENGINE",
        help="any of %(choices)s",
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--rounds", type=int, help="time each workload this many times")
    length.add_argument(
        "--seconds",
        type=float,
        default=60,
        help=f"or for this long, and at least {FEWEST_ROUNDS} times (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    if len(machine.pin_to_cores()) < machine.THREADS:
        parser.error(f"the comparison needs {machine.THREADS} CPUs")
    models = Models(arguments.shape)
    rounds, seconds = (
        (arguments.rounds, 0.0) if arguments.rounds else (FEWEST_ROUNDS, arguments.seconds)
    )
    results = compare(models, arguments.engines, arguments.workloads, rounds, seconds)
    print_comparison(results)

    choices = ("shape", "engines", "workloads")
    if all(getattr(arguments, name) == parser.get_default(name) for name in choices):
        name = "-".join(re.findall(r"\w+", f"{results['cpu']} {results['back_end']}".lower()))
        _save(results, ROOT / "bench" / "results" / f"{name}.json", ROOT / "docs" / "speed.svg")
    else:
        _save(results, models.folder / "comparison.json", models.folder / "speed.svg")


if __name__ == "__main__":
    main()
