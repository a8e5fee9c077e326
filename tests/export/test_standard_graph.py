"""The unfused graph, in stock ONNX Runtime, against transformers."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 7, 33, 150])
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
CHECKPOINTS = {
    "qwen3": {},
    "qwen3 with biases": {"attention_bias": True},
    "qwen2": {"family": "qwen2"},
    "llama": {"family": "llama"},
    "llama with biases": {"family": "llama", "attention_bias": True},
    "fp16": {"dtype": torch.float16},
    "fp32 in shards": {"dtype": torch.float32, "sharded": True},
    "one logit": {"num_labels": 1},
    "default labels": {"num_labels": 2},
    "no grouped heads": {"num_key_value_heads": 6},
    "large epsilon": {"rms_norm_eps": 0.1},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}},
    "llama3 rope": {"family": "llama", "rope_parameters": LLAMA3},
}


def error_of(checkpoint, output, expected):
    run = open_raw(export_model(checkpoint, output, fuse=False))
    return max(relative_error(run(padded(ROWS, side)), expected) for side in ("left", "right"))


@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_computes_what_transformers_does(tmp_path, options):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", **options)
    expected = reference_logits(load_reference(checkpoint), ROWS)
    assert error_of(checkpoint, tmp_path / "out", expected) < FP32_TOLERANCE


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 300.0}, LLAMA3])
def test_reads_the_older_spelling_of_rope(tmp_path, rope):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", "llama", rope_parameters=dict(rope))
    expected = reference_logits(load_reference(checkpoint), ROWS)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    edit_config(
        checkpoint,
        rope_parameters=...,
        rope_theta=rope["rope_theta"],
        rope_scaling=scaling if "factor" in scaling else None,
    )
    assert error_of(checkpoint, tmp_path / "out", expected) < FP32_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_a_silent_config_means_what_it_means_to_transformers(tmp_path, family):
    head_dim = 128 if family == "qwen3" else 12
    checkpoint = make_checkpoint(tmp_path / "checkpoint", family, head_dim=head_dim)
    edit_config(checkpoint, head_dim=..., rope_parameters=..., rms_norm_eps=..., layer_types=...)
    expected = reference_logits(load_reference(checkpoint), ROWS)
    assert error_of(checkpoint, tmp_path / "out", expected) < FP32_TOLERANCE


def test_reads_the_names_of_a_compiled_model(classifier, out):
    expected = reference_logits(load_reference(classifier), ROWS)
    compiled = torch.compile(load_reference(classifier)).state_dict()
    assert all(name.startswith("_orig_mod.") for name in compiled)
    safetensors.torch.save_file(compiled, classifier / "model.safetensors")
    assert error_of(classifier, out, expected) < FP32_TOLERANCE


def test_the_user_says_whether_a_heads_bias_is_meant(classifier, out):
    without, bias = reference_logits(load_reference(classifier), ROWS), torch.tensor([1.0, -2, 3])
    edit_tensors(classifier, lambda tensors: tensors.update({"score.bias": bias}))
    with pytest.raises(AmxError, match=r"score\.bias.*--head-bias.*--no-head-bias"):
        export_model(classifier, out)
    for meant, expected in ((True, without + bias.numpy()), (False, without)):
        logits = open_raw(export_model(classifier, out, head_bias=meant, fuse=False))(padded(ROWS))
        assert relative_error(logits, expected) < FP32_TOLERANCE


def test_is_valid_standard_onnx(tmp_path):
    folder = export_model(make_checkpoint(tmp_path / "checkpoint"), tmp_path / "out", fuse=False)
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 23)]
    assert [value.name for value in model.graph.input] == ["input_ids", "attention_mask"]
    assert [value.name for value in model.graph.output] == ["logits"]
    assert open_raw(folder)(padded(ROWS)).dtype == np.float32


def test_needs_no_torch(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, peft=None);"
        "import onnxruntime_ep_amx as amx; amx.export_model(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, checkpoint, tmp_path / "out"], check=True)
    assert json.loads((tmp_path / "out/config.json").read_text())["onnxruntime_ep_amx"]["fused"]
