"""Make the models that the benchmarks run, each once, under build/bench/.

They are Qwen3 classifiers with seeded random weights, which cost the same time as trained ones.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import machine
from bench.processes import in_new_process
from onnxruntime_ep_amx.messages import notice
from onnxruntime_ep_amx.runtime import get_library_path

ROOT = Path(__file__).parents[1]
FULL_SIZE = "qwen3-0.6b"
PAD_ID = 0

_QWEN3 = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "max_position_embeddings": 40_960,
    # transformers needs a pad id to pool a batch, and a relative error needs several logits.
    "pad_token_id": PAD_ID,
    "num_labels": 8,
}
_TINY = {
    "vocab_size": 1000,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
SHAPES: dict[str, dict[str, Any]] = {FULL_SIZE: _QWEN3, "tiny": _QWEN3 | _TINY}


@dataclass(frozen=True)
class Models:
    """One shape's files. Each method makes its file if need be, and returns the path."""

    shape: str = FULL_SIZE
    cache: Path = ROOT / "build" / "bench"

    @property
    def folder(self) -> Path:
        return self.cache / self.shape

    @property
    def vocab_size(self) -> int:
        return int(SHAPES[self.shape]["vocab_size"])

    def checkpoint(self) -> Path:
        return self._cached("checkpoint", _write_checkpoint, self.shape)

    def torch_graph(self, opset: int) -> Path:
        """The fp32 graph from PyTorch's exporter."""
        return self._cached(f"opset{opset}", _write_graph, self.checkpoint(), opset) / "model.onnx"

    def dynamic_int8_graph(self) -> Path:
        # Without VNNI, ONNX Runtime's 8-bit products saturate unless the weights have 7 bits.
        flags = machine.cpu_flags()
        seven_bits = "avx2" in flags and not flags & {"avx512_vnni", "avx_vnni"}
        name = "opset23-int7" if seven_bits else "opset23-int8"
        return self._cached(name, _quantize, self.torch_graph(23), seven_bits) / "model.onnx"

    def our_graph(self, weights: str = "bf16") -> Path:
        """Our export, made again after each build, as that may have changed the packing."""
        name = f"ours-{weights}"
        graph = self.folder / name / "model.onnx"
        if graph.exists() and graph.stat().st_mtime < Path(get_library_path()).stat().st_mtime:
            shutil.rmtree(graph.parent)
        return self._cached(name, export, self.checkpoint(), weights) / "model.onnx"

    def _cached(self, name: str, write: Callable[..., None], *arguments: object) -> Path:
        target = self.folder / name
        if not target.exists():
            notice(f"Making {target}")
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                staged = Path(scratch, name)
                staged.mkdir()
                in_new_process(write, staged, *arguments)
                staged.rename(target)
        return target


# These run in child processes, and import there what would swell every process that is measured.


def export(folder: Path, checkpoint: Path, weights: str = "bf16") -> None:
    from onnxruntime_ep_amx.export import export_model

    export_model(checkpoint, folder, weights=weights)


def _write_checkpoint(folder: Path, shape: str) -> None:
    from bench import torch_models

    torch_models.write_checkpoint(folder, SHAPES[shape])


def _write_graph(folder: Path, checkpoint: Path, opset: int) -> None:
    from bench import torch_models

    torch_models.write_graph(folder, checkpoint, opset)


def _quantize(folder: Path, graph: Path, seven_bits: bool) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        graph,
        folder / "model.onnx",
        op_types_to_quantize=["MatMul", "Gather"],
        per_channel=True,
        reduce_range=seven_bits,
        use_external_data_format=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=FULL_SIZE)
    models = Models(parser.parse_args().shape)
    print(models.checkpoint())
    for opset in (20, 23):
        print(models.torch_graph(opset))
    print(models.dynamic_int8_graph())
    for weights in ("bf16", "int8"):
        print(models.our_graph(weights))


if __name__ == "__main__":
    main()
