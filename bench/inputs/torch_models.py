"""What PyTorch makes for the benchmarks: checkpoints, their ONNX graphs and their outputs."""

# mypy: allow-untyped-calls

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForSequenceClassification,
)
from transformers.utils import logging

from bench.inputs.workloads import Batch

logging.disable_progress_bar()


class Classifier(torch.nn.Module):
    """A checkpoint as a function from ids and mask to logits."""

    def __init__(self, checkpoint: Path, dtype: str = "float32", attention: str = "sdpa") -> None:
        super().__init__()
        self.model = Qwen3ForSequenceClassification.from_pretrained(
            checkpoint, dtype=dtype, attn_implementation=attention
        )
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(
            input_ids, attention_mask, position_ids=_positions(input_ids), use_cache=False
        ).logits
        return logits.float()


class Embedder(torch.nn.Module):
    """A checkpoint as a function from ids and mask to the mean of the tokens, at unit length."""

    def __init__(self, checkpoint: Path, dtype: str = "float32", attention: str = "sdpa") -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(
            checkpoint, dtype=dtype, attn_implementation=attention
        )
        self.model.pooler = None
        self.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states = self.model(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=_positions(input_ids)
        ).last_hidden_state
        return torch.nn.functional.normalize((states.float() * attention_mask[..., None]).sum(1))


def _positions(input_ids: torch.Tensor) -> torch.Tensor:
    # With the default single row of positions, an opset 23 graph fails on a batch of two.
    return torch.arange(input_ids.shape[1]).expand_as(input_ids)


def is_embedder(checkpoint: Path) -> bool:
    return (checkpoint / "modules.json").exists()


def load(checkpoint: Path, dtype: str = "float32", attention: str = "sdpa") -> torch.nn.Module:
    return (Embedder if is_embedder(checkpoint) else Classifier)(checkpoint, dtype, attention)


@torch.inference_mode()
def run(model: torch.nn.Module, batch: Batch) -> NDArray[np.float32]:
    return np.asarray(model(**{name: torch.from_numpy(x) for name, x in batch.items()}))


def example_inputs() -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and a mask with padding, without which a trace would leave the mask out."""
    ids = torch.ones(2, 16, dtype=torch.int64)
    return ids, (torch.arange(16) < torch.tensor([[16], [9]])).long()


def write_embedder(folder: Path, source: str) -> None:
    """Save a published encoder with sentence-transformers, which gives a bare one mean pooling."""
    from sentence_transformers import SentenceTransformer

    SentenceTransformer(source, device="cpu").save(str(folder), create_model_card=False)


def write_encoder(folder: Path, settings: Mapping[str, Any]) -> None:
    """Save an embedder with seeded random weights, and no tokenizer."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings)
    AutoModel.from_config(config, dtype="bfloat16").save_pretrained(folder)
    # A Pooling module without a config takes the mean.
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in (("Transformer", ""), ("Pooling", "1_Pooling"))
    ]
    (folder / "modules.json").write_text(json.dumps(modules))


def write_pickled(folder: Path, checkpoint: Path) -> None:
    weights = shutil.ignore_patterns("*.safetensors")
    shutil.copytree(checkpoint, folder, ignore=weights, dirs_exist_ok=True)
    torch.save(load_file(checkpoint / "model.safetensors"), folder / "pytorch_model.bin")


def write_outputs(folder: Path, checkpoint: Path, batches: Sequence[Batch]) -> None:
    model = load(checkpoint)
    np.savez(folder / "outputs.npz", *(run(model, batch) for batch in batches))


@torch.inference_mode()
def write_logits(folder: Path, checkpoint: Path, rows: Sequence[list[int]]) -> None:
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    for index, ids in enumerate(rows):
        np.save(folder / f"{index}.npy", model(torch.tensor([ids])).logits[0])


def write_checkpoint(folder: Path, settings: Mapping[str, Any], generates: bool = False) -> None:
    """Save a Qwen3 model with seeded random weights, whose words are w0, w1 and so on."""
    torch.manual_seed(0)
    config = Qwen3Config(**settings)
    kind = AutoModelForCausalLM if generates else AutoModelForSequenceClassification
    model = kind.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)
    write_tokenizer(folder, config)


def write_tokenizer(folder: Path, config: Any) -> None:
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # With no end token, Qwen's tokenizer class would add one past the vocabulary.
    ends = dict.fromkeys(("pad_token", "eos_token"), f"w{config.pad_token_id}")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **ends).save_pretrained(folder)


def write_graph(folder: Path, checkpoint: Path, opset: int) -> None:
    """Export in fp32, as ONNX Runtime's CPU provider has no bf16 GEMM."""
    axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        load(checkpoint),
        example_inputs(),
        folder / "model.onnx",
        output_names=["sentence_embedding" if is_embedder(checkpoint) else "logits"],
        dynamic_shapes=(axes, axes),
        opset_version=opset,
        external_data=True,
        verbose=False,
    )


class _TokenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, inputs: Sequence[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output
        self.eval()

    def forward(self, *values: torch.Tensor) -> Any:
        return self.model(**dict(zip(self.inputs, values, strict=True)))[self.output]


def write_traced_graph(graph: Path, checkpoint: Path) -> Any:
    """Write an encoder as ONNX Runtime's optimizer knows it best, and return its configuration.

    That takes the TorchScript exporter, eager attention and, where there are any, token types.
    """
    model = Embedder(checkpoint, attention="eager").model
    trace(graph, model, "last_hidden_state")
    return model.config


def trace(graph: Path, model: Any, output: str, token_types: bool = True) -> None:
    ids, mask = example_inputs()
    inputs = {"input_ids": ids, "attention_mask": mask}
    if token_types and hasattr(model.config, "type_vocab_size"):
        inputs["token_type_ids"] = torch.zeros_like(ids)
    torch.onnx.export(
        _TokenStates(model, list(inputs), output),
        tuple(inputs.values()),
        str(graph),  # Given a Path, it cannot write past 2 GiB.
        input_names=list(inputs),
        output_names=[output],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in inputs},
        opset_version=17,
        dynamo=False,
    )
