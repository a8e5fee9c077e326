"""Time the key-value cache: policies that take turns, and texts that share nothing.

Every time is that of a whole `Classifier.predict` on fresh texts, tokenizing included.
"""

import argparse
import itertools
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import onnxruntime_ep_amx as amx
from bench.harness import machine
from bench.harness.tables import print_table
from bench.harness.timing import interleave, timed
from bench.inputs.models import FULL_SIZE, SHAPES, Models

POLICY_TOKENS = 700
QUESTION_TOKENS = 12
# The rows and tokens of a call that shares nothing: too short to be kept, kept on probation, bulk.
UNSHARED = {"short": (1, QUESTION_TOKENS), "long": (1, 128), "bulk": (33, 64)}


class Words:
    """Random texts in the benchmark's vocabulary, where each word is a token."""

    def __init__(self, models: Models) -> None:
        self._ids, self._random = range(2, models.vocab_size), random.Random(0)

    def __call__(self, count: int) -> str:
        return " ".join(f"w{id}" for id in self._random.choices(self._ids, k=count))


def exported(models: Models, name: str, template: str) -> Path:
    folder = models.folder / name
    if not folder.exists():
        amx.export_model(
            models.checkpoint(), folder, template=template, max_tokens=2 * POLICY_TOKENS
        )
    return folder


def race(
    title: str, calls: Mapping[str, Callable[[Any], object]], fresh: Callable[[], Any], rounds: int
) -> None:
    """Prints each one's median ratio to the first, round by round."""
    timings = interleave({name: timed(call) for name, call in calls.items()}, fresh, rounds=rounds)
    first = next(iter(timings.values())).seconds
    ratios = [float(np.median(np.divide(each.seconds, first))) for each in timings.values()]
    rows = (
        [name, f"{timing.median * 1e3:,.1f}", f"{ratio:.3f}"]
        for (name, timing), ratio in zip(timings.items(), ratios, strict=True)
    )
    print_table(f"{title}, {rounds} rounds", ["Classifier", "Median, ms", "Ratio"], rows)


def time_policies(fixed: Path, open_ended: Path, policies: list[str], words: Words) -> None:
    yardstick = amx.Classifier(fixed, threads=machine.THREADS, kv_cache_mb=0)
    cached = amx.Classifier(open_ended, threads=machine.THREADS)
    turns = itertools.cycle(policies)

    def alternate(text: str) -> None:
        cached.predict(text, instruction=next(turns))

    yardstick.predict(words(QUESTION_TOKENS))
    first_uses = [timed(alternate)(words(QUESTION_TOKENS)) for _ in policies]
    race(
        f"A text of {QUESTION_TOKENS} tokens after a policy of {POLICY_TOKENS}",
        {"One policy, fixed at export": yardstick.predict, "Three policies in turn": alternate},
        lambda: words(QUESTION_TOKENS),
        rounds=30,
    )
    print(f"\nA policy's first use takes {np.median(first_uses) * 1e3:,.0f} ms")


def time_unshared(folder: Path, rows: int, tokens: int, words: Words) -> None:
    off = amx.Classifier(folder, threads=machine.THREADS, kv_cache_mb=0)
    on = amx.Classifier(folder, threads=machine.THREADS)
    for classifier in (off, on):
        classifier.predict(words(tokens), "")
    race(
        f"{rows} x {tokens} tokens that share nothing",
        {
            "Cache off": lambda texts: off.predict(texts, ""),
            "Cache on": lambda texts: on.predict(texts, ""),
        },
        lambda: [words(tokens) for _ in range(rows)],
        rounds=min(max(4000 // (rows * tokens), 3), 40),
    )
    print(f"\nThe cache has taken {on._model.cache.stats().bytes / 2**20:,.0f} MB")


def main() -> None:
    parts = ["policies", *UNSHARED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default=FULL_SIZE)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    arguments = parser.parse_args()
    machine.pin_to_cores()
    models = Models(arguments.model)
    words = Words(models)
    policies = [words(POLICY_TOKENS) for _ in range(3)]
    fixed = exported(models, "fixed-policy", f"{policies[0]} {{text}}")
    open_ended = exported(models, "any-policy", "{instruction} {text}")
    print(machine.cpu_name())
    for part in arguments.parts:
        if part == "policies":
            time_policies(fixed, open_ended, policies, words)
        else:
            time_unshared(open_ended, *UNSHARED[part], words)
