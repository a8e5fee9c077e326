"""Time each GEMM of Qwen3-0.6B against PyTorch's and against the instruction peak.

Our time includes scaling and rounding the activations. Every call meets weights that have left the
caches, as they have in a model. PyTorch's weights are laid out beforehand too, where it can.
"""

import argparse
import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench.harness import native
from bench.harness.machine import THREADS, cpu_name, has_bf16, pin_to_cores
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from onnxruntime_ep_amx import _native

# PyTorch's threads would otherwise go on spinning through our turn.
os.environ["GOMP_SPINCOUNT"] = "10000"
import torch

Floats = NDArray[np.float32]
Contender = Callable[[Floats], float]
Loop = Callable[[int], int]

# outputs, inputs
SHAPES = {
    "QKV": (4096, 1024),
    "Output": (1024, 2048),
    "Gate and up": (6144, 1024),
    "Down": (1024, 3072),
}
COLD_WEIGHTS = 48_000_000  # in one turn: 96 MB of bf16, past the share of L3 that two cores get
# A column's title, and the ending of its loops' names in peak.cc.
PEAKS = {"Peak": "", "Peak with adders": "_with_adders"}


def ours(matrices: list[Floats], weights: str) -> Contender:
    packed = [_native.pack_weights(matrix, weights) for matrix in matrices]
    x = np.random.default_rng(0).standard_normal((40, matrices[0].shape[1]), dtype=np.float32)
    expected = x @ matrices[-1].T
    error = np.linalg.norm(_native.time_products(x, packed, THREADS)[1] - expected)
    if not error < 0.02 * np.linalg.norm(expected):
        raise SystemExit("Our GEMM is wrong, so it is not timed.")
    return lambda x: float(np.mean(_native.time_products(x, packed, THREADS)[0]))


def pytorch(matrices: list[Floats], rows: int) -> dict[str, Contender]:
    def contender(
        dtype: torch.dtype, pack: Callable[..., object], run: Callable[..., object]
    ) -> Contender:
        plain = [torch.from_numpy(matrix).to(dtype) for matrix in matrices]
        packed = [pack(matrix) for matrix in plain]

        def seconds(x: Floats) -> float:
            tensor = torch.from_numpy(x).to(dtype)
            start = time.perf_counter()
            for pair in zip(packed, plain, strict=True):
                run(tensor, *pair)
            return (time.perf_counter() - start) / len(plain)

        return seconds

    def onednn(dtype: torch.dtype) -> Contender:
        return contender(
            dtype,
            lambda w: torch.ops.mkldnn._reorder_linear_weight(w, rows),
            lambda x, w, _: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""),
        )

    peers = {"oneDNN fp32": onednn(torch.float32)}
    if torch.backends.mkl.is_available():  # type: ignore[no-untyped-call]
        peers["MKL fp32"] = contender(
            torch.float32,
            lambda w: torch.ops.mkl._mkl_reorder_linear_weight(w, rows),
            lambda x, w, plain: torch.ops.mkl._mkl_linear(x, w, plain, None, rows),
        )
    if has_bf16():
        peers["oneDNN bf16"] = onednn(torch.bfloat16)
        peers["matmul bf16"] = contender(torch.bfloat16, lambda w: w, lambda x, w, _: x @ w.T)
    return peers


def peak_loops(name: str) -> dict[str, Loop]:
    """Those that a back end has for a weight format."""
    if name.startswith(("portable", "neon")):
        return {}
    library = native.load(Path(__file__).with_name("peak.cc"))
    loops = {
        title: getattr(library, name + end)
        for title, end in PEAKS.items()
        if hasattr(library, name + end)
    }
    for loop in loops.values():
        loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_int64
    return loops


def peak(loop: Loop, operations: int) -> Contender:
    """The seconds that `operations` take on all threads, with nothing to load or store."""

    def rate(_: int) -> float:
        start = time.perf_counter()
        return loop(2_000_000) / (time.perf_counter() - start)

    def seconds(_: Floats) -> float:
        with ThreadPoolExecutor(THREADS) as pool:
            return operations / sum(pool.map(rate, range(THREADS)))

    return seconds


def measure(
    shape: tuple[int, int], rows: int, weights: str, loops: dict[str, Loop], rounds: int
) -> dict[str, float]:
    """Each contender's median rate, in GOP/s."""
    outputs, inputs = shape
    random = np.random.default_rng(0)
    matrices = list(
        random.standard_normal((COLD_WEIGHTS // (outputs * inputs), *shape), dtype=np.float32)
    )
    operations = 2 * rows * outputs * inputs
    contenders = {"Ours": ours(matrices, weights), **pytorch(matrices, rows)}
    contenders |= {title: peak(loop, operations) for title, loop in loops.items()}

    def fresh_input() -> Floats:
        return random.standard_normal((rows, inputs), dtype=np.float32)

    interleave(contenders, fresh_input, rounds=1)
    timings = interleave(contenders, fresh_input, rounds=rounds)
    return {name: operations / timing.median / 1e9 for name, timing in timings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--weights", choices=["bf16", "int8"], default="bf16")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()

    pin_to_cores()
    torch.set_num_threads(THREADS)
    isa = _native.selected_isa()
    loops = peak_loops(f"{isa}_{args.weights}")

    print(f"{THREADS} threads of {cpu_name()}, {isa} back end, {args.weights} weights")
    for rows in args.rows:
        table = {}
        for name, shape in SHAPES.items():
            rates = measure(shape, rows, args.weights, loops, args.rounds)
            best_peer = max(rate for who, rate in rates.items() if who not in ("Ours", *PEAKS))
            table[f"{name}, {shape[0]} x {shape[1]}"] = {
                **{who: f"{rate:,.0f}" for who, rate in rates.items()},
                "Over the best peer": f"{rates['Ours'] / best_peer:.2f}x",
                **{f"Of the {who.lower()}": f"{rates['Ours'] / rates[who]:.0%}" for who in loops},
            }
        header = ["GEMM", *next(iter(table.values()))]
        print_table(
            f"{rows} rows, GOP/s", header, ([name, *row.values()] for name, row in table.items())
        )
