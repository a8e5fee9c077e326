"""Time a graph from `optimize` against our own export of the same checkpoint."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bench import machine
from bench.models import Models
from bench.processes import in_new_process
from bench.tables import print_table
from bench.timing import interleave, timed
from onnxruntime_ep_amx import optimize_model
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.folder import MODEL_FILE

TOKENS = 128
ROUNDS = 15


def optimize(source: Path, folder: Path) -> tuple[float, int]:
    start = time.perf_counter()
    optimize_model(source, folder)
    return time.perf_counter() - start, machine.peak_bytes()


def main() -> None:
    machine.pin_to_cores()
    models, random = Models(), np.random.default_rng(0)

    def fresh_input() -> dict[str, NDArray[np.int64]]:
        ids = random.integers(1, models.vocab_size, (1, TOKENS))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    with tempfile.TemporaryDirectory(dir=models.cache) as scratch:
        folder = Path(scratch, "optimized")
        seconds, peak = in_new_process(optimize, models.torch_graph(20), folder)
        graphs = {"Exported": models.our_graph("bf16"), "Optimized": folder / MODEL_FILE}
        contenders = {
            name: timed(partial(open_session(graph, machine.THREADS).run, None))
            for name, graph in graphs.items()
        }
        interleave(contenders, fresh_input, rounds=1)
        timings = interleave(contenders, fresh_input, rounds=ROUNDS)
    print(f"Optimizing PyTorch's opset 20 graph took {seconds:.0f} s and {peak / 1e9:.2f} GB")
    print_table(
        f"{machine.cpu_name()}: {TOKENS} tokens, {ROUNDS} rounds",
        ["Graph", "Median, ms"],
        ([name, f"{timing.median * 1e3:,.0f}"] for name, timing in timings.items()),
    )


if __name__ == "__main__":
    main()
