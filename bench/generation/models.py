"""The language models that generate, and each engine's file of them."""

import ctypes
import hashlib
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.inputs.models import SHAPES, Models
from bench.inputs.workloads import PAD_ID

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "smollm2"


@dataclass(frozen=True)
class LanguageModels(Models):
    """A shape with seeded random weights and a tied head, or else CHAT_MODEL."""

    task = "generate"

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.name}-generate"

    def checkpoint(self) -> Path:
        if self.name not in SHAPES:
            return self._cached("checkpoint", "generation.models.download", CHAT_MODEL)
        # The pad token's embedding is zeros, so no reply ends early.
        settings = SHAPES[self.name] | {"tie_word_embeddings": True, "eos_token_id": PAD_ID}
        return self._cached("checkpoint", "inputs.torch_models.write_checkpoint", settings, True)

    def logits(self, rows: Sequence[list[int]]) -> list[Path]:
        """For each row, a file of what transformers gives after each token in fp32."""
        name = f"logits-{hashlib.sha256(repr(rows).encode()).hexdigest()[:12]}"
        folder = self._cached(name, "inputs.torch_models.write_logits", self.checkpoint(), rows)
        return sorted(folder.iterdir(), key=lambda path: int(path.stem))

    def our_folder(self, weights: str) -> Path:
        return self.our_graph(weights).parent

    def gguf_folder(self, kind: str) -> Path:
        """`kind` is one of llama.cpp's file types."""
        if kind == "BF16":
            return self._cached("gguf-BF16", "generation.models.write_gguf", self.checkpoint())
        source = self.gguf_folder("BF16") / "model.gguf"
        return self._cached(f"gguf-{kind}", "generation.models.quantize_gguf", source, kind)

    def gguf_with_tokenizer(self, kind: str) -> Path:
        """CHAT_MODEL's, which llama.cpp's grammars need."""
        if kind == "BF16":
            return self._cached(
                "chat-BF16", "generation.models.write_gguf", self.checkpoint(), True
            )
        source = self.gguf_with_tokenizer("BF16") / "model.gguf"
        return self._cached(f"chat-{kind}", "generation.models.quantize_gguf", source, kind)

    def genai_folder(self, precision: str, *options: str) -> Path:
        """`options` are its builder's."""
        name = "-".join(["genai", precision, *options])
        writer = "generation.models.build_for_genai"
        return self._cached(name, writer, self.checkpoint(), precision, options)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("model.*"))


# These fill a folder, in a child process.


def download(folder: Path, source: str) -> None:
    from huggingface_hub import snapshot_download

    snapshot_download(source, local_dir=folder, allow_patterns=["*.json", "model.safetensors"])


def write_gguf(folder: Path, checkpoint: Path, with_tokenizer: bool = False) -> None:
    """llama.cpp's converter refuses a made-up tokenizer, and a model that gets ids needs none."""
    import gguf
    import ml_dtypes  # noqa: F401  NumPy learns bfloat16 from it.
    from safetensors.numpy import load_file
    from transformers import AutoConfig

    config = json.loads(AutoConfig.from_pretrained(checkpoint).to_json_string(use_diff=False))
    family = config["model_type"]
    writer = gguf.GGUFWriter(folder / "model.gguf", family)
    describe_for_gguf(writer, config)
    if with_tokenizer:
        _add_tokenizer(writer, checkpoint, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config["num_hidden_layers"])
    renamed = {}
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        if family == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = _with_rotary_pairs_adjacent(tensor, config["head_dim"])
        renamed[names.get_name(name, try_suffixes=[".weight"])] = tensor
    save_gguf(writer, renamed)


def save_gguf(writer: Any, tensors: Mapping[str, NDArray[Any]]) -> None:
    """Matrices of bf16 stay so, and all else becomes fp32."""
    import gguf

    for name, tensor in tensors.items():
        if tensor.ndim == 1 or tensor.dtype == np.float32:
            writer.add_tensor(name, tensor.astype(np.float32))
        else:
            raw_type = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def describe_for_gguf(writer: Any, config: Mapping[str, Any]) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])


def _add_tokenizer(writer: Any, checkpoint: Path, config: Mapping[str, Any]) -> None:
    from gguf import TokenType

    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types(
        [TokenType.CONTROL if id in special else TokenType.NORMAL for id in range(len(ids))]
    )
    writer.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _with_rotary_pairs_adjacent(matrix: NDArray[Any], head_size: int) -> NDArray[Any]:
    halves = matrix.reshape(-1, 2, head_size // 2, matrix.shape[1])
    return halves.swapaxes(1, 2).reshape(matrix.shape)


def quantize_gguf(folder: Path, source: Path, kind: str) -> None:
    """As llama-quantize does by default, which keeps the head in more bits."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    target = folder / "model.gguf"
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize to {kind}")


def build_for_genai(folder: Path, checkpoint: Path, precision: str, options: Sequence[str]) -> None:
    command: list[str | Path] = [
        *(sys.executable, "-m", "onnxruntime_genai.models.builder", "--execution_provider", "cpu"),
        *("--input", checkpoint, "--output", folder, "--cache_dir", folder / "cache"),
        *("--precision", precision, "--extra_options", "hf_token=false", *options),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(f"onnxruntime-genai's builder failed:\n{result.stderr}")
