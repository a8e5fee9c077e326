"""What PyTorch makes for the benchmarks: a random checkpoint, and its ONNX graphs."""

# mypy: allow-untyped-calls

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3ForSequenceClassification,
)
from transformers.utils import logging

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
        # With the default single row of positions, an opset 23 graph fails on a batch of two.
        positions = torch.arange(input_ids.shape[1]).expand_as(input_ids)
        logits: torch.Tensor = self.model(
            input_ids, attention_mask, position_ids=positions, use_cache=False
        ).logits
        return logits.float()


def write_checkpoint(folder: Path, settings: Mapping[str, Any]) -> None:
    """Save a Qwen3 classifier with seeded random weights, whose words are w0, w1 and so on."""
    torch.manual_seed(0)
    config = Qwen3Config(**settings)
    model = AutoModelForSequenceClassification.from_config(config, dtype="bfloat16")
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=f"w{config.pad_token_id}"
    ).save_pretrained(folder)


def write_graph(folder: Path, checkpoint: Path, opset: int) -> None:
    """Export in fp32, as ONNX Runtime's CPU provider has no bf16 products."""
    ids = torch.ones(2, 16, dtype=torch.int64)
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=4096)}
    torch.onnx.export(
        Classifier(checkpoint),
        (ids, torch.ones_like(ids)),
        folder / "model.onnx",
        output_names=["logits"],
        dynamic_shapes=(axes, axes),
        opset_version=opset,
        external_data=True,
        verbose=False,
    )
