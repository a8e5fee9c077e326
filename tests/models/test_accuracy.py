"""Small fused models against transformers in fp32, on every back end.

The tolerance is the error of PyTorch's own bf16 run of the same model on the same rows.
"""

import functools

import pytest
import torch

from tests.support.families import FAMILIES, FUSED
from tests.support.reference import (
    INT8_TOLERANCE,
    load_reference,
    open_rows,
    padded,
    random_rows,
    reference_embeddings,
    reference_logits,
    reference_means,
    reference_outputs,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 2, 15, 16, 17, 33, 64, 131])


def sizes(hidden, intermediate, heads, kv_heads, head_dim):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


MODELS = {
    "qwen3": {},
    "qwen3 with biases": {"attention_bias": True},
    "qwen3 with odd sizes": sizes(37, 51, 3, 1, 6),
    "qwen3 with whole tiles": sizes(64, 128, 4, 2, 128),
    "qwen3 with wide layers": sizes(300, 1100, 5, 5, 34),
    "qwen3 with one layer": {"num_hidden_layers": 1},
    "qwen3 in fp32": {"dtype": torch.float32, "sharded": True},
    "qwen3 in fp16": {"dtype": torch.float16},
    "qwen2": {"family": "qwen2"} | sizes(56, 90, 7, 1, 8),
    "llama": {"family": "llama", "num_hidden_layers": 3},
    "qwen3 with outliers": {"outliers": True},
    "qwen2 with outliers": {"family": "qwen2", "outliers": True},
    "llama with outliers": {"family": "llama", "outliers": True},
}


@functools.cache
def reference(folder, outputs_of=reference_logits, lengths=None):
    """The fp32 outputs, and how far those of bf16 are from them."""
    rows = random_rows(lengths) if lengths else ROWS
    exact, narrow = (
        outputs_of(load_reference(folder, dtype), rows) for dtype in (torch.float32, torch.bfloat16)
    )
    return exact, relative_error(narrow, exact)


@pytest.mark.parametrize("model", MODELS)
def test_logits(checkpoint, exported, isa, model):
    folder = checkpoint(num_labels=19, **MODELS[model])
    expected, bf16_error = reference(folder)
    assert relative_error(open_raw(exported(folder))(padded(ROWS)), expected) <= bf16_error


@pytest.mark.parametrize("model", MODELS)
def test_int8_logits(checkpoint, exported, isa, model):
    folder = checkpoint(num_labels=19, **MODELS[model])
    logits = open_raw(exported(folder, weights="int8"))(padded(ROWS))
    assert relative_error(logits, reference(folder)[0]) <= INT8_TOLERANCE


def test_embeddings(checkpoint, exported, isa):
    folder = checkpoint(head="none")
    expected, bf16_error = reference(folder, reference_embeddings)
    embeddings = open_raw(exported(folder, task="embed"))(padded(ROWS))
    assert relative_error(embeddings, expected) <= bf16_error


def test_rows_up_to_the_models_limit(checkpoint, exported, isa):
    folder, lengths = checkpoint(num_labels=19), (1024, 513)
    expected, bf16_error = reference(folder, lengths=lengths)
    logits = open_raw(exported(folder))(padded(random_rows(lengths)))
    assert relative_error(logits, expected) <= bf16_error


@pytest.mark.parametrize(("case", "task"), FUSED)
def test_families(family, exported, isa, case, task):
    folder = family(case, task)
    expected, bf16_error = reference(
        folder, reference_means if task == "embed" else reference_outputs
    )
    assert relative_error(open_rows(exported(folder))(ROWS), expected) <= bf16_error


@pytest.mark.parametrize("case", ["gte", "jina_v3", "eurobert", "electra"])
def test_encoders_with_outliers(checkpoint, exported, isa, case):
    (family, config), lengths = FAMILIES[case], (1, 33, 131, 403)
    folder = checkpoint(family=family, head="tag", num_labels=19, outliers=True, **config)
    expected, bf16_error = reference(folder, reference_outputs, lengths)
    assert relative_error(open_rows(exported(folder))(random_rows(lengths)), expected) <= bf16_error


@pytest.mark.parametrize("case", FAMILIES)
def test_families_in_int8(family, exported, isa, case):
    folder = family(case, "classify")
    logits = open_rows(exported(folder, weights="int8"))(ROWS)
    assert relative_error(logits, reference(folder, reference_outputs)[0]) <= INT8_TOLERANCE
