"""Quantized and fp16 ONNX files in amx.InferenceSession, against stock ONNX Runtime on each."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_amx as amx
from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import calls_in_a_turn, interleave, time_turn
from bench.inputs.published import Published, PublishedFiles
from bench.inputs.workloads import (
    QUESTIONS_IN_A_BATCH,
    WORKLOADS,
    Batch,
    Questions,
    Workload,
)
from bench.peers.engines import Output

STOCK, OURS = "stock", "ours"

FILES: dict[str, Callable[[PublishedFiles], Published]] = {
    "minilm-dynamic": lambda files: files.minilm("dynamic"),
    "minilm-qdq": lambda files: files.minilm("qdq"),
    "minilm-int4": lambda files: files.minilm("int4"),
    "minilm-fp16": lambda files: files.minilm("fp16"),
    "smollm2-int4": lambda files: files.smollm2("int4"),
    "smollm2-fp32": lambda files: files.smollm2("fp32"),
}


def measure(sides: dict[str, PausedProcess], file: Published, path: Path, rounds: int) -> list[str]:
    texts, random = Questions(path, file.tokenizer), np.random.default_rng(0)
    questions = Workload("", texts.typical_lengths(QUESTIONS_IN_A_BATCH))
    sample = questions.draw(random, texts)
    sides[STOCK].call(_open, STOCK, file.original)
    expected = sides[STOCK].call(_states, sample)
    errors = []
    for name, process in sides.items():
        process.call(_open, name, file.graph)
        error = np.linalg.norm(process.call(_states, sample) - expected) / np.linalg.norm(expected)
        errors.append(f"{error:.2%}")

    def race(workload: Workload) -> str:
        def draw(count: int) -> list[Batch]:
            return [workload.draw(random, texts) for _ in range(count)]

        calls = calls_in_a_turn(min(process.call(_time, draw(1)) for process in sides.values()))
        contenders = {name: partial(process.call, _time) for name, process in sides.items()}
        timings = interleave(contenders, partial(draw, calls), rounds=rounds)
        ratio = Ratio.of(timings[STOCK].seconds, timings[OURS].seconds)
        return f"{timings[OURS].median * 1e3:,.1f} ms, {ratio}"

    return [*errors, *(map(race, (questions, WORKLOADS["128"])) if rounds else "--")]


# These run in the child processes.

_session: Any
_head_dim: int


def _open(side: str, graph: Path) -> None:
    global _session, _head_dim
    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    _session = (amx if side == OURS else ort).InferenceSession(graph, options)
    if (config := graph.with_name("genai_config.json")).exists():
        _head_dim = json.loads(config.read_text())["model"]["decoder"]["head_size"]


def _run(batch: Batch) -> Output:
    ids, feeds = batch["input_ids"], dict[str, Any](batch)
    for value in _session.get_inputs():
        if value.name == "token_type_ids":
            feeds[value.name] = np.zeros_like(ids)
        elif value.name.startswith("past"):
            feeds[value.name] = np.zeros((len(ids), value.shape[1], 0, _head_dim), np.float32)
    return np.asarray(_session.run(None, feeds)[0])


def _states(batch: Batch) -> Output:
    return np.asarray(_run(batch)[batch["attention_mask"] == 1])


def _time(batches: list[Batch]) -> float:
    return time_turn(_run, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a CSV with a column named text")
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument(
        "--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL + 2, help="0 measures only the errors"
    )
    arguments = parser.parse_args()
    if not arguments.questions.is_file():
        parser.error(f"there is no file {arguments.questions}")
    machine.pin_to_cores()
    files = PublishedFiles("published", questions=arguments.questions)
    made = {name: FILES[name](files) for name in arguments.files}
    os.environ["XDG_CACHE_HOME"] = str(files.folder / "cache")
    with PausedProcess(STOCK) as stock, PausedProcess(OURS) as ours:
        sides = {STOCK: stock, OURS: ours}
        rows = [
            [name, *measure(sides, file, arguments.questions, arguments.rounds)]
            for name, file in made.items()
        ]
    print_table(
        f"The tokens' distance from fp32, our time, and its ratio, on {machine.setting()}:",
        ["File", "Stock's error", "Ours", "32 questions, padded", "One text of 128 tokens"],
        rows,
    )
