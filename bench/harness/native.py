"""Compile one of the benchmarks' C++ files for this CPU, and load it."""

import ctypes
import os
import subprocess
from pathlib import Path

from bench import ROOT


def load(source: Path) -> ctypes.CDLL:
    library = ROOT / "build" / "bench" / f"{source.stem}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    fetched = [path.parent for path in ROOT.glob("build/headers/*/include/hwy")]
    includes = [ROOT / "ep_plugin", *fetched, os.environ.get("HWY_INCLUDE_DIR", ROOT)]
    flags = ["-std=c++20", "-O3", "-march=native", "-shared", "-fPIC", "-DHWY_DISABLE_PCLMUL_AES"]
    subprocess.run(
        ["c++", *flags, *(f"-I{path}" for path in includes), source, "-o", library], check=True
    )
    return ctypes.CDLL(str(library))
