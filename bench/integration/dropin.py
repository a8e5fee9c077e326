"""The same program with and without `amx.accelerate()`, and the time that a session takes to open.

Run it in the environment that has Optimum: `.venv-optimum/bin/python -m bench dropin`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import onnxruntime_ep_amx as amx
from bench import ROOT
from bench.harness import machine
from bench.harness.processes import PausedProcess, in_new_process
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave, timed
from bench.inputs.workloads import QUESTIONS_IN_A_BATCH, read_questions
from bench.integration.libraries import MINILM, lay_out_minilm, point_chroma_at
from bench.peers.engines import Output

Program = Callable[[Any], Output]

VIT = "google/vit-base-patch16-224"
STOCK, OURS = "onnxruntime", "onnxruntime_ep_amx"

# ONNX Runtime is imported beforehand, and our package within the time.
START = f"""
import importlib, sys, time, onnxruntime
start = time.perf_counter()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {machine.THREADS}
session = importlib.import_module(sys.argv[1]).InferenceSession(sys.argv[2], options)
print(time.perf_counter() - start)
"""


def compare(questions: list[str], folder: Path, vit: Path | None, rounds: int) -> None:
    graphs = {"MiniLM": folder / "onnx" / "model.onnx"} | ({"ViT-base": vit} if vit else {})
    starts = [[name, *_starts(graph, rounds)] for name, graph in graphs.items()]
    random = np.random.default_rng(0)

    def texts(count: int) -> list[str]:
        return [questions[index] for index in random.integers(len(questions), size=count)]

    def image() -> Output:
        return random.standard_normal((1, 3, 224, 224), np.float32)

    cases: list[tuple[str, Callable[[], Program], Callable[[], Any]]] = [
        ("fastembed", partial(_fastembed, folder), partial(texts, 256)),
        ("Optimum", partial(_optimum, folder), partial(texts, 256)),
        ("sentence-transformers", partial(_sentence_transformers, folder), partial(texts, 256)),
        ("Chroma", partial(_chroma, folder), partial(texts, 64)),
    ]
    if vit:
        cases.append(("ViT-base, one image", partial(_vit, vit), image))
    with PausedProcess(STOCK) as stock, PausedProcess(OURS) as ours:
        rows = [
            [name, *_race({STOCK: stock, OURS: ours}, load, draw, rounds)]
            for name, load, draw in cases
        ]
    print_table(
        f"Inputs a second, on {machine.setting()}, {rounds} rounds:",
        ["Program", "Without", "With", "Ratio (95% interval)", "Least cosine"],
        rows,
    )
    print_table(
        "Seconds to open a session in a new process:",
        ["Model", "Stock", "First start", "Later starts", "Ratio (95% interval)"],
        starts,
    )


def _race(
    sides: dict[str, PausedProcess],
    load: Callable[[], Program],
    draw: Callable[[], Any],
    rounds: int,
) -> list[str]:
    warm_up = draw()
    for name, process in sides.items():
        process.call(_load, load, warm_up, name == OURS)
    contenders = {name: partial(process.call, _time) for name, process in sides.items()}
    timings = interleave(contenders, draw, rounds=rounds)
    expected, actual = (np.concatenate(sides[name].call(_results)) for name in (STOCK, OURS))
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    cosine = ((expected * actual).sum(axis=1) / norms).min()
    ratio = Ratio.of(timings[STOCK].seconds, timings[OURS].seconds)
    rates = [f"{len(warm_up) / timings[name].median:,.1f}" for name in (STOCK, OURS)]
    return [*rates, str(ratio), f"{cosine:.6f}"]


def _starts(graph: Path, rounds: int) -> list[str]:
    def start(package: str, model: Path) -> float:
        return float(subprocess.check_output([sys.executable, "-c", START, package, model]))

    first = start(OURS, graph)
    timings = interleave(
        {x: partial(start, x) for x in (STOCK, OURS)}, lambda: graph, rounds=rounds
    )
    seconds = [timings[STOCK].median, first, timings[OURS].median]
    ratio = Ratio.of(timings[STOCK].seconds, timings[OURS].seconds)
    return [*(f"{x:.2f}" for x in seconds), str(ratio)]


def _vit_graph() -> Path:
    graph = ROOT / "build" / "bench" / "vit-base" / "model.onnx"
    if not graph.exists():
        in_new_process(_export_vit, graph.parent)
    return graph


# These run in the child processes.

_loaded: Program
_outputs: list[Output] = []


def _load(load: Callable[[], Program], warm_up: Any, accelerated: bool) -> None:
    global _loaded
    with amx.accelerate() if accelerated else nullcontext():
        _loaded = load()
        _loaded(warm_up)  # Chroma opens its session now.
    _outputs.clear()


def _time(inputs: Any) -> float:
    return timed(lambda x: _outputs.append(_loaded(x)))(inputs)


def _results() -> list[Output]:
    return _outputs


def _options() -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    return options


def _fastembed(folder: Path) -> Program:
    from fastembed import TextEmbedding

    files = str(folder / "onnx")
    model = TextEmbedding(MINILM, files, machine.THREADS, specific_model_path=files)
    return lambda texts: np.stack(list(model.embed(texts, batch_size=QUESTIONS_IN_A_BATCH)))


def _optimum(folder: Path) -> Program:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = ORTModelForFeatureExtraction.from_pretrained(
        folder / "onnx", session_options=_options()
    )

    def embed(texts: list[str]) -> Output:
        vectors = []
        for start in range(0, len(texts), QUESTIONS_IN_A_BATCH):
            batch = texts[start : start + QUESTIONS_IN_A_BATCH]
            inputs = tokenizer(batch, padding=True, return_tensors="np")
            mask = inputs["attention_mask"].astype(np.float32)
            weights = mask / mask.sum(axis=1, keepdims=True)
            vectors.append((weights[:, None] @ model(**inputs).last_hidden_state)[:, 0])
        return np.concatenate(vectors)

    return embed


def _sentence_transformers(folder: Path) -> Program:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)  # It only pools, and more threads would spin beside ours.
    settings = {"session_options": _options(), "provider": "CPUExecutionProvider"}
    model = SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings)
    return lambda texts: np.asarray(model.encode(texts, show_progress_bar=False))


def _chroma(folder: Path) -> Program:
    embed = point_chroma_at(folder)()
    return lambda texts: np.stack(embed(texts))


def _vit(graph: Path) -> Program:
    import onnxruntime as ort

    session = ort.InferenceSession(graph, _options())
    return lambda pixels: session.run(None, {"pixel_values": pixels})[0]


def _export_vit(folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(VIT, folder, task="image-classification", do_validation=False, no_post_process=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a CSV with a column named text")
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL + 2)
    parser.add_argument("--no-vit", action="store_true", help="leave out ViT-base")
    arguments = parser.parse_args()
    if not arguments.questions.is_file():
        parser.error(f"there is no file {arguments.questions}")
    machine.pin_to_cores()
    vit = None if arguments.no_vit else _vit_graph()
    with tempfile.TemporaryDirectory() as scratch:
        folder = lay_out_minilm(Path(scratch, "minilm"))
        os.environ["XDG_CACHE_HOME"] = scratch  # So that the first start finds no entry.
        questions = read_questions(arguments.questions)
        compare(questions, folder, vit, max(1, arguments.rounds))
