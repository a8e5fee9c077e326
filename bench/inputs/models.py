"""The models that the benchmarks run, and each engine's file of them, made once in build/bench/.

The decoders are Qwen3 classifiers with seeded random weights, which cost the same time as trained
ones. Encoders give the mean of their tokens at unit length, and `ENCODERS` have their own weights.
"""

import hashlib
import json
import pickle
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from bench import ROOT
from bench.harness import machine
from bench.harness.processes import in_new_process
from bench.inputs.workloads import PAD_ID, Batch, Questions, RandomTokens, Texts, Workload
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.running.runtime import get_library_path

FULL_SIZE = "qwen3-0.6b"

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
ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "bert-base": "google-bert/bert-base-uncased",
    "modernbert-base": "answerdotai/ModernBERT-base",
}
# Published shapes with seeded random weights. What is not given is transformers' default.
ENCODER_SHAPES: dict[str, dict[str, Any]] = {
    "gte-base": {"model_type": "gte", "vocab_size": 30_528, "type_vocab_size": 0},
    "jina-v3": {"model_type": "jina_embeddings_v3"},
    "eurobert-210m": {"model_type": "eurobert"},
    "electra-small": {"model_type": "electra"},
}
TITLES = {
    "minilm": "MiniLM",
    "bert-base": "bert-base",
    "modernbert-base": "ModernBERT-base",
    FULL_SIZE: "Qwen3-0.6B",
}
CALIBRATION_LENGTHS = (16, 32, 32, 128) * 8


@dataclass(frozen=True)
class Models:
    """One model's files. Each method makes its file if need be, and returns the path."""

    name: str = FULL_SIZE
    cache: Path = ROOT / "build" / "bench"
    questions: Path | None = None  # A CSV of real texts, for an encoder.
    task: ClassVar[str | None] = None  # Left to the checkpoint.

    @property
    def folder(self) -> Path:
        return self.cache / self.name

    @property
    def is_encoder(self) -> bool:
        return self.name not in SHAPES

    @property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.checkpoint() / "config.json").read_text()))

    @property
    def vocab_size(self) -> int:
        return int((self.config if self.is_encoder else SHAPES[self.name])["vocab_size"])

    def texts(self) -> Texts:
        if self.name in ENCODERS and self.questions:
            return Questions(self.questions, self.checkpoint() / "tokenizer.json")
        return RandomTokens(self.vocab_size)

    def checkpoint(self) -> Path:
        if shape := ENCODER_SHAPES.get(self.name):
            return self._cached("checkpoint", "inputs.torch_models.write_encoder", shape)
        if self.is_encoder:
            return self._cached(
                "checkpoint", "inputs.torch_models.write_embedder", ENCODERS[self.name]
            )
        return self._cached("checkpoint", "inputs.torch_models.write_checkpoint", SHAPES[self.name])

    def pickled(self) -> Path:
        """The checkpoint, with its weights in pytorch_model.bin."""
        return self._cached("pickled", "inputs.torch_models.write_pickled", self.checkpoint())

    def reference(self, batches: Sequence[Batch]) -> list[NDArray[np.float32]]:
        """What transformers gives in fp32."""
        digest = hashlib.sha256(pickle.dumps([x["input_ids"].tolist() for x in batches]))
        name = f"reference-{digest.hexdigest()[:12]}"
        folder = self._cached(name, "inputs.torch_models.write_outputs", self.checkpoint(), batches)
        return list(np.load(folder / "outputs.npz").values())

    def our_graph(self, weights: str = "bf16") -> Path:
        """Our export, made again whenever the library or the exporter has changed."""
        name = f"ours-{weights}"
        graph = self.folder / name / "model.onnx"
        sources = [*ROOT.glob("export/**/*.py"), *ROOT.glob("graph_passes/**/*.py")]
        changed = max(path.stat().st_mtime for path in [Path(get_library_path()), *sources])
        if graph.exists() and graph.stat().st_mtime < changed:
            shutil.rmtree(graph.parent)
        folder = self._cached(name, "inputs.models.export", self.checkpoint(), weights, self.task)
        return folder / "model.onnx"

    def torch_graph(self, opset: int) -> Path:
        """The fp32 graph from PyTorch's exporter."""
        folder = self._cached(
            f"opset{opset}", "inputs.torch_models.write_graph", self.checkpoint(), opset
        )
        return folder / "model.onnx"

    def optimized_graph(self) -> Path:
        """An encoder after ONNX Runtime's own transformer optimizer."""
        folder = self._cached(
            "optimized", "inputs.peer_files.optimize_transformer", self.checkpoint()
        )
        return folder / "model.onnx"

    def dynamic_int8_graph(self) -> Path:
        # Without VNNI, ONNX Runtime's 8-bit GEMMs saturate unless the weights have 7 bits.
        flags = machine.cpu_flags()
        seven_bits = "avx2" in flags and not flags & {"avx512_vnni", "avx_vnni"}
        name = "dynamic-int7" if seven_bits else "dynamic-int8"
        graph = self.optimized_graph() if self.is_encoder else self.torch_graph(23)
        # The optimizer's Attention holds weights. The quantizer would mistake opset 23's for it.
        operators = ["MatMul", "Attention"] if self.is_encoder else ["MatMul"]
        folder = self._cached(
            name, "inputs.peer_files.quantize_dynamic", graph, operators, seven_bits
        )
        return folder / "model.onnx"

    def openvino_graph(self) -> Path:
        folder = self._cached(
            "openvino", "inputs.peer_files.convert_to_openvino", self.checkpoint()
        )
        return folder / "model.xml"

    def nncf_weights_graph(self) -> Path:
        folder = self._cached(
            "nncf-weights", "inputs.peer_files.compress_weights", self.openvino_graph()
        )
        return folder / "model.xml"

    def nncf_static_graph(self) -> Path:
        """Calibrated on texts like those that it will be timed on."""
        texts, random = self.texts(), np.random.default_rng(1)
        samples = [Workload("", (length,)).draw(random, texts) for length in CALIBRATION_LENGTHS]
        name = f"nncf-static-{texts.name}"
        folder = self._cached(
            name, "inputs.peer_files.quantize_static", self.openvino_graph(), samples
        )
        return folder / "model.xml"

    def ctranslate2_folder(self) -> Path:
        return self._cached(
            "ctranslate2", "inputs.peer_files.convert_to_ctranslate2", self.checkpoint()
        )

    def _cached(self, name: str, writer: str, *arguments: object) -> Path:
        """`writer` is named and not imported, as its libraries would swell measured processes."""
        target = self.folder / name
        if not target.exists():
            log.info(f"Making {target}")
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                staged = Path(scratch, name)
                staged.mkdir()
                in_new_process(_write, writer, staged, *arguments)
                staged.rename(target)
        return target


# These run in child processes.


def _write(writer: str, *arguments: object) -> None:
    module, function = writer.rsplit(".", 1)
    getattr(import_module(f"bench.{module}"), function)(*arguments)


def export(folder: Path, checkpoint: Path, weights: str = "bf16", task: str | None = None) -> None:
    from onnxruntime_ep_amx.export import export_model

    export_model(checkpoint, folder, task=task, weights=weights)
