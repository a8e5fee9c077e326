"""Time all that the AMX back end does beside its tile instructions, on a CPU with or without them.

python -m bench free-tiles [--baseline LIBRARY] [--profile]

A copy of the library gets no-ops in their place. Its results are garbage, and its time is a floor
under the real one: never a speed on AMX. docs/amx.md says what it leaves out.
"""

import argparse
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime as ort

from bench import ROOT
from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave, time_turn
from bench.inputs.models import FULL_SIZE, TITLES, Models
from bench.inputs.workloads import WORKLOADS, Batch, Workload
from bench.kernels import shares

CASES = {
    FULL_SIZE: WORKLOADS["512"],
    "bert-base": WORKLOADS["512"],
    "minilm": Workload("64 texts of 16 tokens", (16,) * 64),
}

_TILE_INSTRUCTION = re.compile(
    r"^ *(?P<address>\w+):\t(?P<code>[0-9a-f ]+)\t(?:tile|tdp|..tilecfg)", re.MULTILINE
)
_FIRST_FUNCTION = re.compile(
    r"^(?P<address>\w+) <.*> \(File Offset: (?P<offset>\w+)\)", re.MULTILINE
)
_NO_OP, _IDLE_PREFIX = bytes.fromhex("0f1f440000"), b"\x66"  # As short as the shortest of them.


def without_tiles(library: Path) -> bytes:
    """Each becomes one no-op of its own length, so that as many instructions are decoded."""
    disassemble = ["objdump", "-d", "--section=.text", "--file-offsets", "--insn-width=15"]
    listing = subprocess.check_output([*disassemble, library], text=True)
    first, found = _FIRST_FUNCTION.search(listing), list(_TILE_INSTRUCTION.finditer(listing))
    if not first or not found:
        raise SystemExit(f"{library} has no tile instructions")
    image, shift = bytearray(library.read_bytes()), int(first[2], 16) - int(first[1], 16)
    for each in found:
        start, length = int(each["address"], 16) + shift, len(each["code"].split())
        image[start : start + length] = _NO_OP.rjust(length, _IDLE_PREFIX)
    return bytes(image)


def granting_tiles(folder: Path) -> dict[str, str]:
    """The environment of a process that may use tiles. The tests' emulator then has none to run."""
    emulator = folder / "emulator.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-o", str(emulator)]
    subprocess.run(["c++", ROOT / "tests/emulator/emulator.cc", *flags], check=True)
    return {"LD_PRELOAD": str(emulator), "ORT_AMX_EMULATED": "1", "ORT_AMX_ISA": "amx"}


# These run in child processes.


@cache
def open_session(library: Path, graph: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False
    options.register_custom_ops_library(str(library))
    return ort.InferenceSession(graph, options)


def time_batch(library: Path, graph: Path, batch: Batch) -> float:
    session = open_session(library, graph)
    feed = {it.name: batch.get(it.name, 0 * batch["input_ids"]) for it in session.get_inputs()}
    return time_turn(partial(session.run, None), [feed] * 2)


def profile(library: Path, graph: Path, models: Models) -> dict[str, float]:
    return shares.shares(open_session(library, graph), CASES[models.name], models.texts(), 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--library", type=Path, default=shares.LIBRARY)
    parser.add_argument("--baseline", type=Path, help="another build, which opens the same graphs")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="with Linux's perf")
    arguments = parser.parse_args()
    graphs = {name: Models(name).our_graph() for name in arguments.models}
    machine.pin_to_cores()
    random, rows, profiles = np.random.default_rng(0), [], []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        builds = {}
        with patch.dict(os.environ, granting_tiles(folder)):
            for name in ["library", "baseline"][: 1 + bool(arguments.baseline)]:
                (copy := folder / f"{name}.so").write_bytes(without_tiles(getattr(arguments, name)))
                builds[copy] = stack.enter_context(PausedProcess(f"the {name}"))
        for name, graph in graphs.items():
            turns = {
                it: partial(process.call, time_batch, it, graph) for it, process in builds.items()
            }
            fresh = partial(CASES[name].draw, random, Models(name).texts())
            ours, *others = interleave(turns, fresh, rounds=arguments.rounds).values()
            leads = (str(Ratio.of(other.seconds, ours.seconds)) for other in others)
            rows.append([TITLES[name], CASES[name].title, f"{ours.median * 1e3:.0f}", *leads])
            if arguments.profile:
                copy, process = next(iter(builds.items()))
                profiles.append(process.call(profile, copy, graph, Models(name)))

    vectors = "AVX-512" if "avx512_vnni" in machine.cpu_flags() else "AVX2, unlike any CPU with AMX"
    header = ["Model", "Work", "ms", "Speed over the baseline"][: len(rows[0])]
    title = f"Free tiles on one thread of {machine.cpu_name()}, with vector code in {vectors}"
    print_table(title, header, rows, names=2)
    if profiles:
        parts = ([part, *(f"{it[part]:.1%}" for it in profiles)] for part in profiles[0])
        print_table("Share of that time", ["Part", *(row[0] for row in rows)], parts)
