"""CLIP, SigLIP and GLiNER in their own libraries, with and without `amx.accelerate()`.

Run it in the environment that has Optimum: `.venv-optimum/bin/python -m bench towers ...`.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import onnxruntime_ep_amx as amx
from bench import ROOT
from bench.harness import machine
from bench.harness.processes import PausedProcess, in_new_process
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave, timed
from bench.inputs.workloads import list_photos, read_questions
from bench.integration import tower_models as models
from bench.peers.race import TOLERANCE

Inputs = tuple[list[str], list[Image.Image]]

FOLDER = ROOT / "build" / "bench" / "towers"
STOCK, OURS = "stock", "ours"


class Case(NamedTuple):
    model: str
    open: Callable[[Path, int], models.Program]
    texts: int = 0
    images: int = 0
    questions_in_a_text: int = 1


EXPORTS: dict[str, Callable[[Path], None]] = {
    "gliner": models.export_gliner,
    "clip": partial(models.export_random, family="clip"),
    "siglip": partial(models.export_published, name="google/siglip-base-patch16-224"),
}
_TEXT, _VISION = (partial(models.open_fastembed, tower=name) for name in ("text", "vision"))
CASES = {
    "gliner-one": Case("gliner", models.open_gliner, texts=1, questions_in_a_text=8),
    "gliner-batch": Case("gliner", models.open_gliner, texts=8, questions_in_a_text=3),
    "clip-optimum": Case("clip", models.open_optimum, texts=16, images=4),
    "clip-text": Case("clip", _TEXT, texts=16),
    "clip-vision": Case("clip", _VISION, images=8),
    "siglip-optimum": Case("siglip", models.open_optimum, texts=4, images=1),
    "siglip-text": Case("siglip", _TEXT, texts=8),
    "siglip-vision": Case("siglip", _VISION, images=2),
}


def race(
    sides: dict[str, PausedProcess],
    case: Case,
    questions: list[str],
    photos: list[Path],
    rounds: int,
) -> list[str]:
    random = np.random.default_rng(0)

    def draw() -> Inputs:
        texts = random.choice(questions, (case.texts, case.questions_in_a_text))
        files = (photos[index] for index in random.integers(len(photos), size=case.images))
        return [" ".join(text) for text in texts], [Image.open(x).convert("RGB") for x in files]

    sample = draw()
    expected, actual = (sides[name].call(_open, case, name, sample) for name in (STOCK, OURS))
    pairs = zip(actual, expected, strict=True)
    error = max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs)
    if not error <= TOLERANCE["bf16"]:
        raise SystemExit(f"We disagree with stock on {case.model}: the relative error is {error}.")
    contenders = {name: partial(process.call, _time) for name, process in sides.items()}
    timings = interleave(contenders, draw, rounds=rounds)
    return [
        *(f"{timings[name].median * 1e3:,.0f}" for name in (STOCK, OURS)),
        str(Ratio.of(timings[STOCK].seconds, timings[OURS].seconds)),
        f"{error:.2%}",
    ]


def _export(model: str) -> None:
    if not (folder := FOLDER / model).exists():
        in_new_process(EXPORTS[model], staged := folder.with_suffix(".partial"))
        staged.rename(folder)


# These run in the child processes.

_program: models.Program


def _open(case: Case, side: str, sample: Inputs) -> list[Any]:
    global _program
    torch.set_num_threads(1)  # More would spin beside ONNX Runtime's.
    with amx.accelerate() if side == OURS else nullcontext():
        _program = case.open(FOLDER / case.model, machine.THREADS)
    return _program(*sample)


def _time(inputs: Inputs) -> float:
    def run(each: Inputs) -> object:
        return _program(*each)

    return timed(run)(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a CSV with a column named text")
    parser.add_argument("photos", type=Path, help="a folder of JPEG files")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL + 2)
    arguments = parser.parse_args()
    if not arguments.questions.is_file():
        parser.error(f"there is no file {arguments.questions}")
    machine.pin_to_cores()
    questions, rounds = read_questions(arguments.questions), max(1, arguments.rounds)
    photos = list_photos(arguments.photos)
    for name in arguments.cases:
        _export(CASES[name].model)
    os.environ["XDG_CACHE_HOME"] = str(FOLDER / "cache")
    with PausedProcess(STOCK) as stock, PausedProcess(OURS) as ours:
        sides = {STOCK: stock, OURS: ours}
        rows = [[x, *race(sides, CASES[x], questions, photos, rounds)] for x in arguments.cases]
    print_table(
        f"Milliseconds a call, on {machine.setting()}, {rounds} rounds:",
        ["Case", "Without", "With", "Ratio (95% interval)", "Error"],
        rows,
    )
