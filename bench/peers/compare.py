"""Time us against ONNX Runtime, OpenVINO, CTranslate2 and PyTorch, on the same answers.

Allow 20 GB of memory. A model's run with the default engines and workloads writes bench/results/,
and any other run writes beside its models.
"""

import argparse
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from bench.harness import machine
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL
from bench.inputs.models import ENCODER_SHAPES, ENCODERS, SHAPES, TITLES, Models
from bench.inputs.workloads import QUESTIONS, WORKLOADS, Batch, Workload, workloads_for
from bench.peers import report, results
from bench.peers.engines import ENGINES, Output
from bench.peers.race import Limits, race, relative_error
from bench.peers.results import EngineResult, Results, WorkloadResult
from bench.peers.worker import Worker
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import log

# The package that each engine's library comes from.
PACKAGES = {"bench.inputs.torch_models": "torch"}
ERROR_SAMPLE = Workload("Each engine's error is measured on these, one at a time", (32,) * 16)


class Comparison:
    """One model's comparison. Making one makes every file that it needs."""

    def __init__(
        self, models: Models, engines: Sequence[str] = (), workloads: Sequence[str] = ()
    ) -> None:
        self.models, self.texts = models, models.texts()
        engines = engines or [name for name, x in ENGINES.items() if x.by_default(models)]
        self.files = {x: ENGINES[x].model(models) for x in engines if ENGINES[x].takes(models)}
        self.workloads = {
            name: workload
            for name, workload in workloads_for(self.texts, models.is_encoder).items()
            if name in workloads or not workloads
        }
        batches = {
            workload: workload.draw(np.random.default_rng(0), self.texts)
            for workload in [ERROR_SAMPLE, *self.workloads.values()]
        }
        outputs = models.reference(list(batches.values()))
        self.checks: dict[Workload, tuple[Batch, Output]] = {
            workload: (batch, output)
            for (workload, batch), output in zip(batches.items(), outputs, strict=True)
        }

    def run(self, limits: Limits) -> Results:
        back_end = _native.selected_isa()
        libraries = (ENGINES[name].library for name in self.files)
        packages = {"onnxruntime", "transformers", *(PACKAGES.get(x, x) for x in libraries)}
        found = Results(
            model=self.models.name,
            cpu=machine.cpu_name(),
            back_end=back_end,
            threads=machine.THREADS,
            release=machine.RELEASE,
            versions={package: version(package) for package in sorted(packages)},
            engines={},
            workloads={
                name: WorkloadResult(title=workload.title, timed=[], wrong=[])
                for name, workload in self.workloads.items()
            },
        )
        # int8 is compared only with int8, so the two groups need not be in memory together.
        int8 = [name for name in self.files if ENGINES[name].precision == "int8"]
        one_text = {name: x for name, x in self.workloads.items() if len(x.lengths) == 1}
        self._run_group([x for x in self.files if x not in int8], self.workloads, limits, found)
        self._run_group(int8, one_text, limits, found)
        return found

    def _run_group(
        self, engines: list[str], workloads: Mapping[str, Workload], limits: Limits, found: Results
    ) -> None:
        if not engines:
            return
        random = np.random.default_rng(2)
        with ExitStack() as stack:
            log.info(f"{self.models.name}: loading {', '.join(engines)}")
            workers = {name: stack.enter_context(Worker(ENGINES[name])) for name in engines}
            load_seconds = {name: x.load(self.files[name]) for name, x in workers.items()}
            errors = {name: self._error(worker) for name, worker in workers.items()}
            for name, workload in workloads.items():
                log.info(f"{self.models.name}: timing {workload.title}")
                draw = partial(workload.draw, random, self.texts)
                outcome = race(workers, workload, self.checks[workload], draw, limits)
                found["workloads"][name]["timed"] += outcome["timed"]
                found["workloads"][name]["wrong"] += outcome["wrong"]
            for name, worker in workers.items():
                found["engines"][name] = EngineResult(
                    title=worker.title,
                    precision=worker.engine.precision,
                    load_seconds=round(load_seconds[name], 3),
                    peak_bytes=worker.peak_bytes(),
                    error=errors[name],
                )

    def _error(self, worker: Worker) -> float | None:
        batch, expected = self.checks[ERROR_SAMPLE]
        texts = [{name: x[[row]] for name, x in batch.items()} for row in range(len(expected))]
        return relative_error(worker.run(texts)[0], expected)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    names = [*ENCODERS, *ENCODER_SHAPES, *SHAPES]
    add("--models", "--shape", nargs="+", choices=names, default=list(TITLES))
    add("--questions", type=Path, help="a CSV with short real texts in a column named text")
    add("--engines", nargs="+", choices=ENGINES, default=(), metavar="ENGINE", help="%(choices)s")
    add("--workloads", nargs="+", choices=[*WORKLOADS, QUESTIONS], default=())
    add("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL, help="the fewest, for a workload")
    add("--seconds", type=float, default=10, help="for a workload whose ratio stays imprecise")
    add("--prepare", action="store_true", help="make every engine's files, and time nothing")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.questions and not arguments.questions.is_file():
        parser.error(f"there is no file {arguments.questions}")
    if len(machine.pin_to_cores()) < machine.THREADS:
        parser.error(f"the comparison needs {machine.THREADS} CPUs")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    name = f"{machine.cpu_name()} {_native.selected_isa()}".lower()
    cpu_folder = results.FOLDER / "-".join(re.findall(r"\w+", name))
    for model in arguments.models:
        if model in ENCODERS and not arguments.questions:
            log.warning(f"{model} is left out: an encoder needs the real texts of --questions")
            continue
        models = Models(model, questions=arguments.questions)
        comparison = Comparison(models, arguments.engines, arguments.workloads)
        if arguments.prepare:
            continue
        found = comparison.run(Limits(arguments.rounds, arguments.seconds))
        is_whole = model in TITLES and not arguments.engines and not arguments.workloads
        path = cpu_folder / f"{model}.json" if is_whole else models.folder / "comparison.json"
        results.write(found, path)
        log.info(f"Wrote {path}")
        report.print_details(found)
