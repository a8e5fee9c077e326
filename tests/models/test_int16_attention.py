"""What attention in int16 adds to a model's error.

`avx512bw` has the same GEMMs to the bit, and its attention is fp32.
"""

import functools

import pytest

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.running.runtime import available_isas
from tests.support.checkpoints import edit_tensors, make_checkpoint
from tests.support.reference import (
    load_reference,
    padded,
    random_rows,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([*range(40, 400, 15), 700])
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_attention_heads": 4}


def enlarge_key_biases(tensors, size):
    """Qwen2's largest are in the channels that turn slowest, and reach some hundreds."""
    for name, tensor in tensors.items():
        if name.endswith("k_proj.bias"):
            tensor.view(-1, 64)[:, [26, 31, 61]] = size


def enlarge_key_gains(tensors):
    """Unlike the planted outliers, no small query gain makes up for these."""
    for name, tensor in tensors.items():
        if name.endswith("k_norm.weight"):
            tensor[[5, 30]] *= 12


MODELS = {
    "llama": ({"family": "llama"}, None),
    "qwen3 with outliers in its head norms": ({"outliers": True}, None),
    "qwen3 with large key gains": ({}, enlarge_key_gains),
    "qwen2 with outliers": ({"family": "qwen2", "outliers": True}, None),
    **{
        f"qwen2 with key biases of {size}": (
            {"family": "qwen2"},
            functools.partial(enlarge_key_biases, size=size),
        )
        for size in (30, 100, 400)
    },
}


@pytest.mark.skipif("avx512bw" not in available_isas(), reason="it needs avx512bw to compare with")
@pytest.mark.parametrize("model", MODELS)
def test_it_adds_under_a_fifth(tmp_path, monkeypatch, model):
    options, edit = MODELS[model]
    checkpoint = make_checkpoint(tmp_path / "in", num_labels=64, **SIZES, **options)
    if edit:
        edit_tensors(checkpoint, edit)
    expected = reference_logits(load_reference(checkpoint), ROWS)
    folder = export_model(checkpoint, tmp_path / "out")

    def error(isa):
        monkeypatch.setenv("ORT_AMX_ISA", isa)
        return relative_error(open_raw(folder)(padded(ROWS)), expected)

    narrow = [isa for isa in available_isas() if _native.isa_types(isa)["attention"] == "int16"]
    assert max(map(error, narrow)) <= 1.2 * error("avx512bw")
