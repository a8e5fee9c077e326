"""Compare the polynomial for exp and SiLU with a 65,536-entry bf16 table, in speed and error.

The table is at its best here: nothing else competes for L1, as a GEMM's operands would.
"""

import ctypes
from functools import partial

import numpy as np
from numpy.typing import NDArray

from bench import native
from bench.machine import cpu_name, pin_to_cores
from bench.tables import print_table
from bench.timing import interleave, timed

Floats = NDArray[np.float32]

COUNT = 2048
REPEATS = 500


def fresh_input(function: str, random: np.random.Generator) -> Floats:
    """Gates are spread about zero, and a softmax's exponents lie below it."""
    x = 3 * random.standard_normal(COUNT, dtype=np.float32)
    return x if function == "silu" else -2 * np.abs(x)


def exact(function: str, x: Floats) -> NDArray[np.float64]:
    wide = x.astype(np.float64)
    return wide / (1 + np.exp(-wide)) if function == "silu" else np.exp2(wide)


def apply(library: ctypes.CDLL, name: str, x: Floats) -> Floats:
    y = np.empty_like(x)
    library[name](x.ctypes, y.ctypes, ctypes.c_size_t(COUNT), ctypes.c_size_t(REPEATS))
    return y


def main() -> None:
    pin_to_cores(1)
    library = native.load("activation")
    random = np.random.default_rng(0)
    rows = []
    for function in ("silu", "exp2"):
        ways = {
            way: partial(apply, library, f"{function}_{way}") for way in ("polynomial", "table")
        }
        inputs = partial(fresh_input, function, random)
        x = inputs()
        errors = {way: np.abs(run(x) / exact(function, x) - 1).max() for way, run in ways.items()}
        timings = interleave({way: timed(run) for way, run in ways.items()}, inputs, rounds=200)
        rows += [
            [
                f"{function}, {way}",
                f"{timing.median / COUNT / REPEATS * 1e9:.2f}",
                f"{errors[way]:.0e}",
            ]
            for way, timing in timings.items()
        ]
    print_table(
        f"One thread of {cpu_name()}", ["Function", "ns a value", "Worst relative error"], rows
    )


if __name__ == "__main__":
    main()
