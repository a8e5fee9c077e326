"""The embedders that the servers run. Embedding is the one task that all its servers have."""

# mypy: allow-untyped-calls

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.inputs.models import SHAPES, Models

# Servers take text, so random weights need a real tokenizer. This is a byte-level BPE too.
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Embedders(Models):
    """An encoder, or a decoder's shape that gives its last token, as Qwen3-Embedding does."""

    @property
    def folder(self) -> Path:
        return super().folder if self.is_encoder else self.cache / f"{self.name}-embed"

    def checkpoint(self) -> Path:
        if self.is_encoder:
            return super().checkpoint()
        return self._cached("checkpoint", "server.models.write_decoder", SHAPES[self.name])

    def vectors(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """What sentence-transformers gives in fp32."""
        name = f"vectors-{sha256(repr(texts).encode()).hexdigest()[:12]}"
        folder = self._cached(name, "server.models.write_vectors", self.checkpoint(), texts)
        return np.asarray(np.load(folder / "vectors.npy"))

    @property
    def pooling(self) -> str:
        return "mean" if self.is_encoder else "last"

    def older_checkpoint(self) -> Path:
        """In the layout of most published ones, as the peers' libraries read no other."""
        return self._cached("older", "server.models.write_older", self.checkpoint(), self.pooling)

    def gguf(self, llama_cpp: Path, kind: str) -> Path:
        making = ("server.models.convert_to_gguf", llama_cpp, self.older_checkpoint(), kind)
        return self._cached(f"gguf-{kind}", *making) / "model.gguf"


# These fill a folder, in a child process.


def write_decoder(folder: Path, settings: Mapping[str, Any]) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer, Qwen3Config

    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    config = Qwen3Config(**settings)
    config.vocab_size = max(config.vocab_size, len(tokenizer))
    torch.manual_seed(0)
    AutoModel.from_config(config, dtype="bfloat16").save_pretrained(folder)
    _write_modules(folder, "last")


def write_older(folder: Path, checkpoint: Path, pooling: str) -> None:
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).hardlink_to(checkpoint / name)
    tokenizer = json.loads((checkpoint / "tokenizer_config.json").read_text())
    tokenizer.pop("extra_special_tokens", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    config = json.loads((checkpoint / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config.get("rope_parameters", {})))
    _write_modules(folder, pooling)


def write_vectors(folder: Path, checkpoint: Path, texts: list[str]) -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(checkpoint), device="cpu", model_kwargs={"dtype": "float32"})
    np.save(folder / "vectors.npy", model.encode(texts, normalize_embeddings=True))


def convert_to_gguf(folder: Path, llama_cpp: Path, checkpoint: Path, kind: str) -> None:
    converter = [sys.executable, llama_cpp / "convert_hf_to_gguf.py", checkpoint]
    flags = ["--outtype", kind, "--outfile", folder / "model.gguf"]
    subprocess.run([*map(str, converter + flags)], check=True)


def _write_modules(folder: Path, pooling: str) -> None:
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate([("Transformer", ""), ("Pooling", "1_Pooling")])
    ]
    config = json.loads((folder / "config.json").read_text())
    settings = {
        "word_embedding_dimension": config["hidden_size"],
        "pooling_mode_mean_tokens": pooling == "mean",
        "pooling_mode_cls_token": False,
        "pooling_mode_lasttoken": pooling == "last",
    }
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
