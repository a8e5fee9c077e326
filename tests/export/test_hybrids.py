"""LFM2's and Qwen3.5's unfused graphs, in stock ONNX Runtime, against transformers in fp32."""

import numpy as np
import onnx
import pytest
import torch

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_manifest
from tests.support.checkpoints import declare_mean_pooling, edit_config, edit_tensors
from tests.support.families import YARN
from tests.support.hybrids import make_hybrid
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    open_rows,
    padded,
    random_rows,
    reference_means,
    reference_outputs,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([1, 7, 33, 150])


@pytest.mark.parametrize(
    ("family", "config", "edits"),
    [
        ("lfm2", {}, {}),
        (
            "lfm2",  # As it was first published.
            {"conv_L_cache": 5, "block_ffn_dim_multiplier": 1.3},
            dict.fromkeys(("layer_types", "intermediate_size", "rope_parameters"), ...)
            | {"block_ff_dim": 108, "rope_theta": 5e4, "tie_word_embeddings": ...},
        ),
        ("qwen3_5", {"tie_word_embeddings": True}, {}),
        (
            "qwen3_5_text",
            {"attention_bias": True, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
            {"layer_types": ..., "full_attention_interval": 2},
        ),
    ],
)
def test_language_model(tmp_path, out, capsys, family, config, edits):
    checkpoint = make_hybrid(tmp_path / "checkpoint", family, **config)
    edit_config(checkpoint, **edits)
    feeds = padded(ROWS, "left")
    feeds["attention_mask"][3, 40:59] = 0
    attended = feeds["attention_mask"] == 1
    with torch.no_grad():
        logits = load_reference(checkpoint)(**{k: torch.tensor(v) for k, v in feeds.items()}).logits
    if family == "qwen3_5":
        edit_tensors(checkpoint, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2)}))

    export_model(checkpoint, out, fuse=False)
    assert read_manifest(out).task == "generate"
    assert "no use for" not in capsys.readouterr().err
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    actual = open_raw(out)(feeds | {"logits_mask": attended.astype(np.int64)})
    assert relative_error(actual, logits.numpy()[attended]) < FP32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "head"),
    [("lfm2", "none"), ("qwen3_5", "none"), ("qwen3_5", "score"), ("qwen3_5", "tag")],
)
def test_other_heads(tmp_path, out, family, head):
    checkpoint = make_hybrid(tmp_path / "checkpoint", family, head, pad_token_id=ROWS[2][-1])
    if head == "none":
        declare_mean_pooling(checkpoint)
    outputs_of = reference_means if head == "none" else reference_outputs
    expected = outputs_of(load_reference(checkpoint), ROWS)
    run = open_rows(export_model(checkpoint, out, fuse=False))
    assert relative_error(run(ROWS), expected) < FP32_TOLERANCE


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("lfm2", "conv_bias", True),
        ("lfm2", "conv_L_cache", 9),
        ("lfm2", "layer_types", ["conv"] * 4),
        ("lfm2", "is_causal", False),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 4),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_text", "hidden_act", "gelu"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, out, family, key, value):
    checkpoint = make_hybrid(tmp_path / "checkpoint", family)
    edit_config(checkpoint, **{key: value})
    with pytest.raises(AmxError, match=key):
        export_model(checkpoint, out)
