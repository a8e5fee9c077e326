"""Accuracy on BANKING77 with labels of one's own: without training, and from a few examples.

The labels are its 77 names, with spaces for underscores. Every model has its default template.
"""

import argparse
import csv
import math
import random
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import onnxruntime_ep_amx as amx
from bench.harness.tables import print_table

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MODELS = {
    "language-model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "nli": "cross-encoder/nli-MiniLM2-L6-H768",
    "embedder": EMBEDDER,
    "head": EMBEDDER,
}
TEXTS_AT_ONCE = 154


class Example(NamedTuple):
    text: str
    label: str


def read(path: Path, per_label: int | None, seed: int) -> list[Example]:
    """In a seeded order, so that the first of them are a fair sample too."""
    by_label, generator = defaultdict(list), random.Random(seed)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            label = row["category"].replace("_", " ")
            by_label[label].append(Example(row["text"], label))
    chosen = [
        example
        for group in by_label.values()
        for example in generator.sample(group, min(per_label or len(group), len(group)))
    ]
    return generator.sample(chosen, len(chosen))


def count_right(classifier: amx.Classifier, examples: list[Example]) -> int:
    right = 0
    for first in range(0, len(examples), TEXTS_AT_ONCE):
        some = examples[first : first + TEXTS_AT_ONCE]
        found = classifier.predict([each.text for each in some])
        right += sum(it.label == each.label for it, each in zip(found, some, strict=True))
        print(f"{right:,} of {first + len(some):,} right", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="a CSV file with text and category")
    parser.add_argument("test", type=Path, help="another")
    parser.add_argument("--methods", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--per-label", type=int, help="test on so many of each, and not on all")
    parser.add_argument("--shots", type=int, default=8, help="the head's examples of each label")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    test, rows = read(arguments.test, arguments.per_label, arguments.seed), []
    for method in arguments.methods:
        model, threads, note = MODELS[method], arguments.threads, ""
        if method == "head":
            texts, labels = zip(
                *read(arguments.train, arguments.shots, arguments.seed), strict=True
            )
            with tempfile.TemporaryDirectory() as folder:
                began = time.process_time()
                classifier = amx.fit_classifier(model, texts, labels, folder, threads=threads)
            note = (
                f"fitted to {len(texts):,} in {time.process_time() - began:.1f} s of CPU; "
                f"it reports {classifier.held_out_accuracy or math.nan:.1%}"
            )
        else:
            names = sorted({each.label for each in test})
            classifier = amx.Classifier(model, labels=names, threads=threads)
        began = time.process_time()
        accuracy = count_right(classifier, test) / len(test)
        milliseconds = 1000 * (time.process_time() - began) / len(test)
        margin = 1.96 * math.sqrt(accuracy * (1 - accuracy) / len(test))
        rows.append([method, model, note, f"{accuracy:.1%} ± {margin:.1%}", f"{milliseconds:.0f}"])
    header = ["Method", "Model", "", "Accuracy, 95% interval", "CPU ms a text"]
    print_table(f"{len(test):,} questions", header, rows, names=3)
