"""Count what one layer on AMX moves through a model of Sapphire Rapids' caches.

The counts say nothing of time. docs/amx.md describes the model, which is in tests/emulator.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

from bench import ROOT
from bench.harness.tables import print_table

MODELS = ["qwen3-0.6b", "bert-base"]
HEADER = [
    "Tokens, threads",
    "Multiplies",
    "Loads a multiply",
    "From L2, B a multiply",
    "From beyond, B a multiply",
    "From beyond, MB",
    "Weights, MB",
    "Not prefetched, MB",
    "Written back, MB",
]


def build() -> Path:
    folder = ROOT / "build/cache-model"
    cmake = [sys.executable, "-m", "cmake"]
    options = [
        "-DAMX_CACHE_MODEL=ON",
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-DAMX_HEADERS_DIR={ROOT / 'build/headers'}",
    ]
    for arguments in (["-S", ROOT, "-B", folder, *options], ["--build", folder, "-t", "layer"]):
        subprocess.run([*cmake, *map(str, arguments)], stdout=sys.stderr, check=True)
    return folder / "tests/emulator/cache_model/layer"


def count(program: Path, *arguments: object) -> dict[str, int]:
    process = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode != 0:
        raise SystemExit(f"{program} failed with status {process.returncode}: {process.stderr}")
    return {name: it for name, it in json.loads(process.stdout).items() if name != "name"}


def figures(counts: dict[str, int]) -> list[str]:
    multiplies = counts["multiplies"]
    ratios = {"loads": ".2f", "from_l2": ",.0f", "from_beyond": ",.0f"}
    totals = ["from_beyond", "weights", "unprefetched", "to_beyond"]
    return [
        f"{multiplies:,}",
        *(format(counts[name] / multiplies, as_) for name, as_ in ratios.items()),
        *(f"{counts[name] / 1e6:.1f}" for name in totals),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--weights", nargs="+", choices=["bf16", "int8"], default=["bf16"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[32, 128, 256, 512])
    parser.add_argument("--threads", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    options = parser.parse_args()

    program = build()
    for model, weights in itertools.product(options.models, options.weights):
        rows = [
            [f"{tokens}, {threads}", *figures(count(program, model, weights, tokens, threads))]
            for threads, tokens in itertools.product(options.threads, options.tokens)
        ]
        print_table(f"One layer of {model}, {weights}", HEADER, rows)
