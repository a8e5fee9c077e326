"""A sparse and a multi-vector model, each as our export and as a folder that the peers read."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.inputs.models import Models

SPARSE, MULTI_VECTOR = "splade", "colbert"
# SPLADE++ and SPLADE v3 are this masked language model, trained further.
SOURCES = {SPARSE: "google-bert/bert-base-uncased", MULTI_VECTOR: "colbert-ir/colbertv2.0"}


@dataclass(frozen=True)
class Retriever(Models):
    def checkpoint(self) -> Path:
        """A masked language model in a folder named splade is exported as a sparse embedder."""
        return self._cached(self.name, "inputs.retrievers.download", SOURCES[self.name])

    def optimized_graph(self) -> Path:
        """It lies beside the tokenizer."""
        writer = "inputs.retrievers.write_peer_folder"
        return self._cached("peers", writer, self.checkpoint(), self.name) / "model.onnx"


# These run in child processes.


def download(folder: Path, source: str) -> None:
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer*", "vocab.txt", "artifact.metadata"]
    for path in Path(snapshot_download(source, allow_patterns=files)).iterdir():
        if any(map(path.match, files)):
            (folder / path.name).symlink_to(path.resolve())


def write_peer_folder(folder: Path, checkpoint: Path, name: str) -> None:
    """With a graph from ONNX Runtime's transformer optimizer."""
    from transformers import AutoTokenizer

    from bench.inputs import peer_files, torch_models

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        traced, network = Path(scratch, "traced.onnx"), _network(checkpoint, name)
        # fastembed adds ColBERT's marker to the ids and the mask alone.
        torch_models.trace(traced, network, "logits", token_types=name == SPARSE)
        peer_files.optimize_traced(folder, traced, network.config)
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained(folder)
    shutil.copyfile(checkpoint / "config.json", folder / "config.json")


def _network(checkpoint: Path, name: str) -> Any:
    import torch
    from safetensors import safe_open
    from transformers import BertForMaskedLM, BertForTokenClassification

    if name == SPARSE:
        return BertForMaskedLM.from_pretrained(checkpoint, attn_implementation="eager")
    # ColBERT is a linear layer on every token, and fastembed normalizes the result.
    with safe_open(checkpoint / "model.safetensors", "pt") as tensors:
        projection = tensors.get_tensor("linear.weight")
    network = BertForTokenClassification.from_pretrained(
        checkpoint, attn_implementation="eager", num_labels=len(projection)
    )
    network.classifier.weight = torch.nn.Parameter(projection)
    network.classifier.register_parameter("bias", None)
    return network
