"""Time all that the AMX back end does beside its tile instructions, on a CPU with or without them.

python -m bench free-tiles [--against CHECKOUT] [--profile] [--decoding]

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

from bench import ROOT
from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave, timed
from bench.inputs.models import FULL_SIZE, TITLES, Models
from bench.kernels import shares
from bench.kernels.builds import CALLS, Build, open_session, race
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.text.encoding import Encoded

CASES = {FULL_SIZE: CALLS["512"], "bert-base": CALLS["512"], "minilm": CALLS["many"]}
CONTEXT = 4096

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


def freed(build: Build, folder: Path) -> Build:
    copy = Path(tempfile.mkdtemp(dir=folder), build.library.name)
    copy.write_bytes(without_tiles(build.library))
    return build._replace(library=copy)


def time_models(arguments: argparse.Namespace, folder: Path) -> None:
    rows, profiles = [], []
    for models in map(Models, arguments.models):
        builds = [Build(shares.LIBRARY, models.our_graph(), threads=1)]
        builds += [builds[0].of(arguments.against.resolve())] if arguments.against else []
        with ExitStack() as stack, patch.dict(os.environ, granting_tiles(folder)):
            processes = {
                freed(build, folder): stack.enter_context(PausedProcess(str(build.library)))
                for build in builds
            }
            rows.append(race(processes, models, CASES[models.name], arguments.rounds))
            if arguments.profile:
                build, process = next(iter(processes.items()))
                profiles.append(process.call(profile, build, models))

    vectors = "AVX-512" if "avx512_vnni" in machine.cpu_flags() else "AVX2, unlike any CPU with AMX"
    header = ["Model", "Work", "ms", "Over the other build"][: len(rows[0])]
    title = f"Free tiles on one thread of {machine.cpu_name()}, with vector code in {vectors}"
    print_table(title, header, rows, names=2)
    if profiles:
        parts = ([part, *(f"{it[part]:.1%}" for it in profiles)] for part in profiles[0])
        print_table("Share of that time", ["Part", *(row[0] for row in rows)], parts)


def time_decoding(rounds: int, folder: Path) -> None:
    """The steps are a classifier's, since a reply of garbage might end. They lack only the head."""
    own = Build(shares.LIBRARY, Models().our_graph(), threads=1)
    with ExitStack() as stack:
        processes = {own: stack.enter_context(PausedProcess("the CPU's own back end"))}
        with patch.dict(os.environ, granting_tiles(folder)):
            processes[freed(own, folder)] = stack.enter_context(PausedProcess("free tiles"))
        row = np.random.default_rng().integers(1, Models().vocab_size, CONTEXT).tolist()
        turns = {it: partial(process.call, time_step, it) for it, process in processes.items()}
        for turn in turns.values():
            turn(row)
        longer = (row + row[:steps] for steps in range(1, rounds + 1))
        vectors, free = interleave(turns, longer.__next__, rounds=rounds).values()
    print(
        f"\nA step of {TITLES[FULL_SIZE]} at a context of {CONTEXT:,}: {free.median * 1e3:.1f} ms, "
        f"{Ratio.of(vectors.seconds, free.seconds)} the speed of {_native.selected_isa()}"
    )


# These run in child processes.


def profile(build: Build, models: Models) -> dict[str, float]:
    return shares.shares(open_session(build), CASES[models.name], models.texts(), 5)


@cache
def open_model(build: Build) -> Model:
    _native.__file__ = str(build.library)  # The package looks for its library beside this.
    return Model(build.graph.parent, threads=build.threads, max_tokens=2 * CONTEXT)


def time_step(build: Build, ids: list[int]) -> float:
    return timed(partial(open_model(build).run, keep=Keep.ALL))([Encoded(ids)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="as for `builds`")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="with Linux's perf")
    parser.add_argument("--decoding", action="store_true", help="time a step on a long context too")
    arguments = parser.parse_args()
    machine.pin_to_cores()
    with tempfile.TemporaryDirectory() as folder:
        time_models(arguments, Path(folder))
        if arguments.decoding:
            time_decoding(arguments.rounds, Path(folder))
