"""Runs Python in a child process that has AMX: the CPU's own if there is one, or else emulated."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent


def build_library(source, folder):
    library = Path(folder, source).with_suffix(".so")
    flags = ["-std=c++20", "-O3", "-shared", "-fPIC"]
    subprocess.run([os.getenv("CXX", "c++"), *flags, HERE / source, "-o", library], check=True)
    return library


def run_python(emulator, *arguments, **variables):
    """The finished process, with both streams in `stdout`."""
    environment = os.environ | {"LD_PRELOAD": str(emulator), "ORT_AMX_EMULATED": "1"} | variables
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment,
        cwd=HERE.parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def counts(process):
    """How many `configurations`, `loads`, `stores` and `multiplies` were emulated."""
    totals = Counter()
    for line in re.findall(r"AMX emulator: (\d.*)", process.stdout):
        totals.update({name: int(count) for count, name in map(str.split, line.split(", "))})
    return totals
