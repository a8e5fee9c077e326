"""Count the tile instructions that one layer of Qwen3-0.6B's shape executes, in the emulator.

A model's last layer computes little but keys and values, so the counts are those of a model of two
layers less those of a model of one. They say nothing of time.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from bench import torch_models
from bench.models import FULL_SIZE, SHAPES
from bench.tables import print_table
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.runtime import available_isas
from tests.emulator import host  # type: ignore[import-not-found]

SHAPE = SHAPES[FULL_SIZE] | {"vocab_size": 1000}
# The products of two numbers in one tile multiply.
TILE_PRODUCTS = {"bf16": 16 * 16 * 32, "int8": 16 * 16 * 64}

RUN_ONCE = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_ep_amx as amx
options = ort.SessionOptions()
options.intra_op_num_threads = 2
options.register_custom_ops_library(amx.get_library_path())
ids = np.ones((1, int(sys.argv[2])), np.int64)
ort.InferenceSession(sys.argv[1], options).run(None, {"input_ids": ids, "attention_mask": ids})
"""


def needed_multiplies(tokens: int, weights: str) -> float:
    """With no padding, and no score above the diagonal. Attention is bf16 with any weights."""
    queries = SHAPE["num_attention_heads"] * SHAPE["head_dim"]
    keys = SHAPE["num_key_value_heads"] * SHAPE["head_dim"]
    linear = (
        tokens * SHAPE["hidden_size"] * (2 * queries + 2 * keys + 3 * SHAPE["intermediate_size"])
    )
    attention = 2 * queries * tokens * (tokens + 1) / 2
    return float(linear / TILE_PRODUCTS[weights] + attention / TILE_PRODUCTS["bf16"])


def count_run(emulator: Path, folder: Path, tokens: int) -> Counter[str]:
    process = host.run_python(
        emulator, "-c", RUN_ONCE, folder / "model.onnx", tokens, ORT_AMX_ISA="amx"
    )
    if process.returncode != 0:
        raise SystemExit(process.stdout)
    return Counter(host.counts(process))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[512])
    lengths = parser.parse_args().tokens
    if "amx" in available_isas():
        parser.error(
            "this CPU runs the tile instructions itself, so the emulator cannot count them"
        )

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        emulator = host.build_library("emulator.cc", scratch)
        checkpoints = {layers: Path(scratch, f"layers-{layers}") for layers in (1, 2)}
        for layers, checkpoint in checkpoints.items():
            torch_models.write_checkpoint(checkpoint, SHAPE | {"num_hidden_layers": layers})
        for weights in TILE_PRODUCTS:
            one, two = (
                export_model(checkpoint, f"{checkpoint}-{weights}", weights=weights)
                for checkpoint in checkpoints.values()
            )
            for tokens in lengths:
                layer = count_run(emulator, two, tokens) - count_run(emulator, one, tokens)
                multiplies = layer["multiplies"]
                rows.append(
                    [
                        f"{weights}, {tokens} tokens",
                        f"{multiplies:,}",
                        f"{layer['loads'] / multiplies:.3f}",
                        f"{layer['stores'] / multiplies:.3f}",
                        f"{needed_multiplies(tokens, weights) / multiplies:.1%}",
                    ]
                )
    header = ["Run", "Multiplies", "Loads per multiply", "Stores per multiply", "Not padding"]
    print_table("Tile instructions of one layer", header, rows)


if __name__ == "__main__":
    main()
