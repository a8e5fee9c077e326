"""Time the Attention operator alone, and against another build of the library if one is given."""

import argparse
import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, helper

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import Timing, calls_in_a_turn, interleave, time_turn
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running.runtime import get_library_path

Floats = NDArray[np.float32]

# Query heads and key-value heads, by head size: those of MiniLM, bert-base and Qwen3-0.6B.
HEADS = {32: (12, 12), 64: (12, 12), 128: (16, 8)}
MASKS = ("causal", "bidirectional", "windowed")
WINDOW = 65  # ModernBERT's 64 tokens each way.
TOLERANCE = 0.02
CHECKED_QUERIES = 50


@dataclass(frozen=True)
class Case:
    mask: str
    head_dim: int
    tokens: int

    def visible(self, queries: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which keys each of these queries sees."""
        distance: NDArray[np.int64] = np.arange(self.tokens) - queries[:, None]
        if self.mask == "causal":
            return distance <= 0
        return abs(distance) < (WINDOW if self.mask == "windowed" else self.tokens)

    @property
    def operations(self) -> int:
        """The multiplications and additions of both GEMMs, for visible keys only."""
        pairs = int(self.visible(np.arange(self.tokens)).sum())
        return 4 * pairs * HEADS[self.head_dim][0] * self.head_dim

    def draw(self, seed: int) -> tuple[Floats, Floats]:
        heads, kv_heads = HEADS[self.head_dim]
        random = np.random.default_rng(seed)
        q, kv = (
            (random.random((self.tokens, n * self.head_dim), np.float32) - 0.5) * 4
            for n in (heads, 2 * kv_heads)
        )
        return q, kv


def measure(case: Case, builds: Mapping[Path, PausedProcess], seconds: float) -> list[str]:
    """A row of the table. An older build ignores masks that it lacks, so each is checked first."""
    checks = {library: build.call(_check, library, case) for library, build in builds.items()}
    this, *others = builds
    error, call_seconds = checks[this]
    if not error <= TOLERANCE:
        raise SystemExit(f"{case} is off by {error:.2g}, and {TOLERANCE} is allowed.")
    right = [this, *(other for other in others if checks[other][0] <= TOLERANCE)]
    calls = calls_in_a_turn(call_seconds)

    def until_precise(timings: Mapping[Path, Timing]) -> list[Path]:
        ratios = [Ratio.of(timings[other].seconds, timings[this].seconds) for other in right[1:]]
        return [] if ratios and all(ratio.is_precise for ratio in ratios) else right

    contenders = {x: partial(builds[x].call, _time, x, case, calls) for x in right}
    timings = interleave(
        contenders, count(1).__next__, rounds=3, seconds=seconds, referee=until_precise
    )
    median = timings[this].median
    row = [f"{case.mask}, {case.head_dim}, {case.tokens:,}", f"{median * 1e3:,.2f}"]
    row += [f"{case.operations / median / 1e9:,.0f}", f"{error:.1e}"]
    for other in others:
        if other in timings:
            ratio = Ratio.of(timings[other].seconds, timings[this].seconds)
            row += [f"{timings[other].median * 1e3:,.2f}", str(ratio)]
        else:
            row += ["wrong", ""]
    return row


# These run in the child processes.


@functools.lru_cache(maxsize=1)
def _open(library: Path, case: Case) -> Callable[[tuple[Floats, Floats]], Floats]:
    """The library makes its own plan in the same graph, which takes a few microseconds."""
    heads, kv_heads = HEADS[case.head_dim]
    pack = helper.make_node(
        "PackTokens",
        ["ones", "ones"],
        ["tokens", "positions", "plan", "rows"],
        domain=_native.DOMAIN,
        vocab_size=2,
        max_length=case.tokens,
        pooling="none",
        causal=int(case.mask == "causal"),
    )
    attention = helper.make_node(
        "Attention",
        ["q", "kv", "plan"],
        ["y"],
        domain=_native.DOMAIN,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=case.head_dim,
        scale=case.head_dim**-0.5,
        window=WINDOW if case.mask == "windowed" else None,
    )
    types = {"ones": TensorProto.INT64, "q": TensorProto.FLOAT, "kv": TensorProto.FLOAT}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    graph = helper.make_graph(
        [pack, attention], "attention", inputs, [helper.make_empty_tensor_value_info("y")]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_native.DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)

    options = ort.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    options.register_custom_ops_library(str(library))
    session = ort.InferenceSession(model.SerializeToString(), options)
    ones = np.ones((1, case.tokens), np.int64)
    return lambda x: np.asarray(session.run(None, {"ones": ones, "q": x[0], "kv": x[1]})[0])


def _time(library: Path, case: Case, calls: int, seed: int) -> float:
    # A turn repeats its input, since in a model the GEMM before has just left it in the caches.
    return time_turn(_open(library, case), [case.draw(seed)] * calls)


def _check(library: Path, case: Case) -> tuple[float, float]:
    """The relative error of some queries against float64, and the seconds of a call."""
    heads, kv_heads = HEADS[case.head_dim]
    q, kv = case.draw(0)
    rows = np.linspace(0, case.tokens - 1, CHECKED_QUERIES).astype(np.int64)
    found = _open(library, case)((q, kv))[rows]

    queries = q[rows].reshape(len(rows), kv_heads, heads // kv_heads, -1).transpose(1, 2, 0, 3)
    keys, values = (
        kv.astype(np.float64).reshape(-1, 2, kv_heads, 1, case.head_dim).transpose(1, 2, 3, 0, 4)
    )
    weights = np.exp(queries @ keys.mT * case.head_dim**-0.5) * case.visible(rows)
    expected = (weights / weights.sum(-1, keepdims=True)) @ values
    expected = expected.transpose(2, 0, 1, 3).reshape(found.shape)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return float(error), _time(library, case, 1, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another build's libonnxruntime_ep_amx.so")
    parser.add_argument("--masks", nargs="+", choices=MASKS, default=MASKS)
    parser.add_argument("--head-sizes", nargs="+", type=int, choices=HEADS, default=list(HEADS))
    parser.add_argument("--tokens", nargs="+", type=int, default=[512, 1024, 2048, 4096])
    parser.add_argument("--seconds", type=float, default=2, help="the limit for each case")
    arguments = parser.parse_args()
    if arguments.against and not arguments.against.is_file():
        parser.error(f"there is no file {arguments.against}")
    if arguments.against and arguments.against.samefile(get_library_path()):
        parser.error("--against names this build's own library")

    cpus = machine.pin_to_cores()
    libraries = {Path(get_library_path()): "this build"}
    header = ["Mask, head size, tokens", "ms", "GOP/s", "Error"]
    if arguments.against:
        libraries[arguments.against.resolve()] = "the other build"
        header += ["The other build, ms", "Speed-up"]
    cases = product(arguments.masks, arguments.head_sizes, arguments.tokens)
    with ExitStack() as stack:
        builds = {path: stack.enter_context(PausedProcess(x)) for path, x in libraries.items()}
        rows = [measure(Case(*case), builds, arguments.seconds) for case in cases]
    title = f"{len(cpus)} CPUs of {machine.cpu_name()}, {_native.selected_isa()} back end"
    print_table(title, header, rows)
