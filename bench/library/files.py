"""A file job's time and peak memory as its input grows, on a model too small to hide either.

python -m bench files [--rows 20000 200000] [--against OTHER/bin/ort-amx]
"""

import argparse
import csv
import json
import math
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import ROOT
from bench.harness.machine import THREADS, cpu_name, pin_to_cores
from bench.harness.tables import print_table
from bench.harness.timing import interleave

MODEL = ROOT / "tests/models/format_1/bf16"
WORDS = ["the", "movie", "was", "good,", "bad", '"so"', "café", "a", "fine", "film"]
TIMED_OUT = 124  # The exit status of timeout(1).
# The suffix of each input, and how many different keys its rows' nested objects have.
INPUTS = {
    "CSV": (".csv", 0),
    "JSON Lines, 8 nested keys": (".jsonl", 8),
    "JSON Lines, a new nested key a row": (".jsonl", sys.maxsize),
}


def write_input(path: Path, rows: int, keys: int, draw: random.Random) -> Path:
    texts = (" ".join(draw.choices(WORDS, k=draw.randint(3, 12))) for _ in range(rows))
    with path.open("w", encoding="utf-8", newline="") as file:
        if keys:
            for number, text in enumerate(texts):
                row = {"id": number, "text": text, "tags": {f"k{number % keys}": number}}
                file.write(json.dumps(row) + "\n")
        else:
            writer = csv.writer(file)
            writer.writerow(["id", "text"])
            writer.writerows(enumerate(texts))
    return path


def run(program: Path, limit: int, peaks: list[int], input: Path) -> float:
    """The job's seconds: infinity past the limit, NaN if it fails. Adds its peak to `peaks`."""
    with TemporaryDirectory() as folder:
        output = Path(folder, input.name)
        flags = ["--input", input, "-o", output, "--threads", THREADS]
        command = list(map(str, ["timeout", limit, program, "classify", MODEL, *flags]))
        began = time.perf_counter()
        job = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - began
        job.returncode = os.waitstatus_to_exitcode(status)
    peaks.append(usage.ru_maxrss * 1024)
    return {0: seconds, TIMED_OUT: math.inf}.get(job.returncode, math.nan)


def describe(seconds: float, limit: int) -> str:
    if math.isnan(seconds):
        return "fails"
    return f"over {limit}" if seconds > limit else f"{seconds:.2f}"


def measure(programs: dict[str, Path], arguments: argparse.Namespace) -> Iterator[list[str]]:
    draw = random.Random(0)
    for title, (suffix, keys) in INPUTS.items():
        for rows in arguments.rows:
            peaks: dict[str, list[int]] = {name: [] for name in programs}
            jobs = {
                name: partial(run, programs[name], arguments.limit, peaks[name]) for name in peaks
            }
            with TemporaryDirectory() as folder:
                fresh = partial(write_input, Path(folder, f"rows{suffix}"), rows, keys, draw)
                timings = interleave(jobs, fresh, rounds=arguments.rounds)
            figures = [f"{title}, {rows:,} rows"]
            for name, timing in timings.items():
                figures.append(describe(timing.median, arguments.limit))
                figures.append(f"{max(peaks[name]) / 1e6:.0f}")
            yield figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", type=int, default=60, help="seconds for one job")
    parser.add_argument("--against", type=Path, help="another ort-amx, which takes turns with ours")
    arguments = parser.parse_args()
    programs = {"This": Path(sys.executable).with_name("ort-amx")}
    if arguments.against:
        programs["Other"] = arguments.against
    pin_to_cores()
    header = ["Input", *(f"{name}, {unit}" for name in programs for unit in ("s", "MB"))]
    print_table(f"File jobs on {cpu_name()}", header, measure(programs, arguments))
