"""Time unmodified fp32 models with and without AmxExecutionProvider, and compare their outputs."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench.harness import machine
from bench.harness.processes import in_new_process
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from bench.inputs.models import FULL_SIZE, SHAPES, Models
from bench.inputs.workloads import WORKLOADS, Batch, Workload
from bench.peers.engines import Engine, Output, Run
from bench.peers.worker import Worker
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import log

TOLERANCE = 0.02
BERT_VOCAB_SIZE = 30_522
CALLS = {"4": Workload("One text of 4 tokens", (4,))} | {
    name: WORKLOADS[name] for name in ("32", "128", "512", "ragged")
}


@dataclass(frozen=True)
class Subject:
    graph: Callable[[Models], Path]
    is_bert: bool = True


def published_graph(name: str, _: Models) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "onnx/model.onnx"))


def exported_graph(name: str, models: Models) -> Path:
    graph = models.cache / "encoders" / f"{Path(name).name}.onnx"
    if not graph.exists():
        log.info(f"Making {graph}")
        graph.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=graph.parent) as scratch:
            in_new_process(_export, name, Path(scratch, graph.name))
            Path(scratch, graph.name).rename(graph)
    return graph


def optimized_graph(name: str, models: Models) -> Path:
    return Models(name, models.cache).optimized_graph()


SUBJECTS = {
    "qwen3": Subject(partial(Models.torch_graph, opset=23), is_bert=False),
    "qwen3-opset20": Subject(partial(Models.torch_graph, opset=20), is_bert=False),
    "minilm-optimized": Subject(partial(optimized_graph, "minilm")),
    "bert-base-optimized": Subject(partial(optimized_graph, "bert-base")),
    "minilm": Subject(partial(published_graph, "Xenova/all-MiniLM-L6-v2")),
    "distilbert": Subject(
        partial(exported_graph, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    ),
    "cross-encoder": Subject(partial(exported_graph, "cross-encoder/ms-marco-MiniLM-L6-v2")),
}


def measure(name: str, models: Models, calls: list[str], rounds: int, seconds: float) -> None:
    subject = SUBJECTS[name]
    graph = subject.graph(models)
    random = np.random.default_rng(0)
    vocab_size = BERT_VOCAB_SIZE if subject.is_bert else models.vocab_size
    engines = [
        Engine(title, "fp32", "onnxruntime", subject.graph, partial(_open, provider=provider))
        for title, provider in (("Stock", False), ("Provider", True))
    ]

    batch = CALLS["128"].draw(random, vocab_size)
    sizes = [in_new_process(_memory, engine.load, graph, batch) for engine in engines]
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(engine)) for engine in engines]
        print_table(
            f"{name}: loading, and memory after 128 tokens",
            ["Session", "Load, s", "Peak, MB", "Resident, MB"],
            (
                [worker.title, f"{worker.load(graph):.2f}", *(f"{x:,.0f}" for x in size)]
                for worker, size in zip(workers, sizes, strict=True)
            ),
        )
        rows = []
        for workload in (CALLS[call] for call in calls):
            draw = partial(workload.draw, random, vocab_size)
            error = _error(workers, draw())  # This also warms both up.
            contenders = {worker: partial(_seconds, worker) for worker in workers}
            timings = interleave(contenders, draw, rounds=rounds, seconds=seconds)
            stock, ours = (timings[worker].median for worker in workers)
            times = [f"{stock * 1e3:,.2f}", f"{ours * 1e3:,.2f}", f"{stock / ours:.2f}x"]
            rows.append([workload.title, *times, f"{error:.1e}"])
    header = ["Call", "Stock, ms", "Provider, ms", "Ratio", "Error"]
    print_table(f"{name}: median time", header, rows)


def _seconds(worker: Worker, batch: Batch) -> float:
    return worker.run([batch])[1]


def _error(workers: list[Worker], batch: Batch) -> float:
    stock, ours = (worker.run([batch])[0] for worker in workers)
    error = float(np.linalg.norm(ours - stock) / np.linalg.norm(stock))
    if not error <= TOLERANCE:
        raise SystemExit(f"The outputs differ by {error:.2g}, and {TOLERANCE} is allowed.")
    return error


# These run in the child processes.


def _open(graph: Path, provider: bool) -> Run:
    import onnxruntime as ort

    from onnxruntime_ep_amx.running.provider import session_options

    options = session_options() if provider else ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    options.log_severity_level = 3
    session = ort.InferenceSession(graph, options, enable_fallback=False)
    names = [value.name for value in session.get_inputs()]

    def run(batch: Batch) -> Output:
        inputs = batch | {"token_type_ids": np.zeros_like(batch["input_ids"])}
        return np.asarray(session.run(None, {name: inputs[name] for name in names})[0])

    return run


def _memory(load: Callable[[Path], Run], graph: Path, batch: Batch) -> tuple[float, float]:
    run = load(graph)
    run(batch)
    return machine.peak_bytes() / 1e6, machine.resident_bytes() / 1e6


def _export(name: str, graph: Path) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    ids = torch.ones(2, 16, dtype=torch.int64)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    torch.onnx.export(
        AutoModelForSequenceClassification.from_pretrained(name).eval(),
        (),
        graph,
        kwargs=inputs,
        dynamic_shapes={name: {0: "batch", 1: "tokens"} for name in inputs},
        external_data=False,
        verbose=False,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--shape", choices=SHAPES, default=FULL_SIZE, help="of Qwen3")
    parser.add_argument("--rounds", type=int, default=5, help="at least, for each call")
    parser.add_argument("--seconds", type=float, default=3, help="at least, for each call")
    parser.add_argument("--cache", type=Path, default=Models.cache, help="for the models' files")
    arguments = parser.parse_args()
    cpus = machine.pin_to_cores()
    print(f"{len(cpus)} CPUs of {machine.cpu_name()}, {_native.selected_isa()} back end")
    models = Models(arguments.shape, arguments.cache)
    for name in arguments.models:
        measure(name, models, arguments.calls, arguments.rounds, arguments.seconds)
