"""Graphs that PyTorch's exporters and Optimum write, made here from tiny models."""

import numpy as np
import pytest
import torch

from onnxruntime_ep_amx import Classifier, Embedder
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.onnx_files import load_model
from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.dropin.graphs import Ending
from tests.support.checkpoints import make_checkpoint, make_model
from tests.support.graphs import fuse_unpacked, interpret, outline, torch_export
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    reference_logits,
    relative_error,
)

TEXTS = ["the movie was good", "bad", "Review: the movie was neutral, no yes"]
ROWS = random_rows([41, 2, 17])
# Our kernels round operands to 16 bits, in each of two layers' six products. Independent errors of
# 2^-8 add up to this. A bf16 graph differs by as little: its frequencies and scale are rounded.
KERNEL_TOLERANCE = 12**0.5 * 2.0**-8


def run(folder, feeds):
    return open_session(folder / "model.onnx").run(None, feeds)[0]


def names(path):
    graph = load_model(path).graph
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def nodes(folder):
    """But for what they say of padding, which only transformers' graphs may pool."""
    of_padding = ("version", "pooled_place", "pad_id", "padding_sees_keys", "keyless")
    return [
        (op_type, inputs, {name: x for name, x in attributes.items() if name not in of_padding})
        for op_type, inputs, attributes in outline(load_model(folder / "model.onnx"))
    ]


def assert_like_our_export(checkpoint, graph, folder):
    """The same nodes as our export, the right logits on any padding, and the same labels."""
    ours = export_model(checkpoint, folder / "ours")
    theirs = optimize_model(graph, folder / "theirs")
    assert nodes(theirs) == nodes(ours)
    assert names(theirs / "model.onnx") == names(graph)

    logits = run(theirs, padded(ROWS, "left"))
    reference = load_reference(checkpoint)
    expected = reference_logits(reference, ROWS)
    assert relative_error(logits, expected) < KERNEL_TOLERANCE
    if reference.config.pad_token_id is not None:  # Or else the graph pools its last place.
        np.testing.assert_array_equal(logits, run(theirs, padded(ROWS, "right")))
    np.testing.assert_array_equal(logits[1:2], run(theirs, padded(ROWS[1:2])))

    predictions = zip(*(Classifier(each).predict(TEXTS) for each in (theirs, ours)), strict=True)
    for prediction, exported in predictions:
        assert prediction.scores == pytest.approx(exported.scores, abs=KERNEL_TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3", "qwen2", "llama"])
def test_optimum_classifier(optimum, name, tmp_path, capsys):
    folder = optimum / name
    assert_like_our_export(folder / "checkpoint", folder / "graph" / "model.onnx", tmp_path)
    assert "Warning" not in capsys.readouterr().err


def test_optimum_feature_extractor(optimum, tmp_path):
    folder = optimum / "features"
    theirs = optimize_model(folder / "graph", tmp_path / "theirs")
    assert names(theirs / "model.onnx") == names(folder / "graph" / "model.onnx")
    ours = export_model(folder / "checkpoint", tmp_path / "ours", task="embed")
    error = relative_error(Embedder(theirs).encode(TEXTS), Embedder(ours).encode(TEXTS))
    assert error < KERNEL_TOLERANCE


def test_a_graph_that_disagrees_with_its_config_keeps_its_theta(optimum, tmp_path, capsys):
    graph = optimum / "new config" / "graph"
    optimize_model(graph, tmp_path)
    assert "theta 10,000, but config.json says 1,000,000" in capsys.readouterr().err
    feeds = padded(ROWS)
    assert relative_error(run(tmp_path, feeds), run(graph, feeds)) < KERNEL_TOLERANCE


@pytest.mark.parametrize(
    ("family", "opset", "dtype", "config"),
    [
        ("qwen3", 18, torch.bfloat16, {}),
        ("llama", 19, torch.float32, {"num_key_value_heads": 1, "attention": "eager"}),
        ("qwen3", 20, torch.float32, {"pad_token_id": None}),
        ("llama", 21, torch.float16, {"num_key_value_heads": 6, "attention_bias": True}),
        ("qwen2", 22, torch.float32, {}),
        ("qwen3", 23, torch.float32, {}),
        ("qwen2", 23, torch.bfloat16, {}),
    ],
)
def test_torch_classifier(family, opset, dtype, config, tmp_path, capsys):
    config = {"pad_token_id": 0} | config
    attention = config.pop("attention", "sdpa")
    checkpoint = make_checkpoint(tmp_path / "checkpoint", family, dtype=dtype, **config)
    model = load_reference(checkpoint, dtype)
    model.set_attn_implementation(attention)
    # Without a pad id, transformers takes one row at a time.
    rows = 1 if config["pad_token_id"] is None else 2
    graph = torch_export(model, checkpoint / "graph.onnx", opset=opset, rows=rows)
    assert_like_our_export(checkpoint, graph, tmp_path)
    assert "Warning" not in capsys.readouterr().err


def unit_mean(states, mask):
    return torch.nn.functional.normalize((states * mask[..., None]).sum(1) / mask.sum(1)[:, None])


@pytest.mark.parametrize(
    ("head", "finish", "left"),
    [
        ("score", lambda logits, _: logits.softmax(-1), {"Softmax"}),
        ("none", lambda states, _: torch.nn.functional.normalize(states[:, -1]), set()),
        ("none", unit_mean, {"Unsqueeze", "Cast", "ReduceSum", "Div"}),
    ],
    ids=["softmax", "last", "mean"],
)
def test_torchscript_graph_with_an_ending_of_its_own(head, finish, left, tmp_path):
    model = Ending(make_model("qwen3", head, pad_token_id=0), finish)
    inputs = ["input_ids", "attention_mask"]
    graph = torch_export(model, tmp_path / "graph.onnx", opset=18, dynamo=False, input_names=inputs)
    feeds = padded(ROWS, "left")
    with torch.no_grad():
        expected = model(**{name: torch.tensor(array) for name, array in feeds.items()}).numpy()

    fused = load_model(graph)
    assert fuse_unpacked(fused).left.keys() == left
    assert relative_error(interpret(fused, feeds)[0], expected) < FP32_TOLERANCE
    optimized = optimize_model(graph, tmp_path / "out")
    assert relative_error(run(optimized, feeds), expected) < KERNEL_TOLERANCE


def test_torch_feature_extractor_follows_its_position_ids(tmp_path):
    model = make_model("qwen3", "none")
    graph = torch_export(model, tmp_path / "graph.onnx", opset=23, position_ids=True)
    feeds = padded(ROWS)
    feeds["position_ids"] = 3 * np.indices(feeds["input_ids"].shape)[1]
    with torch.no_grad():
        states = model(**{name: torch.tensor(array) for name, array in feeds.items()})[0].numpy()

    actual = run(optimize_model(graph, tmp_path / "out"), feeds)
    assert relative_error(actual, states) < KERNEL_TOLERANCE


def test_a_language_model_is_sent_to_export(tmp_path):
    model = Ending(make_model(head="causal"), lambda logits, _: logits)
    inputs = ["input_ids", "attention_mask"]
    graph = torch_export(model, tmp_path / "graph.onnx", opset=18, dynamo=False, input_names=inputs)
    with pytest.raises(AmxError, match="export --label"):
        optimize_model(graph, tmp_path / "out")


def test_a_fixed_length_is_refused(tmp_path):
    model = Ending(make_model(pad_token_id=0), lambda logits, _: logits)
    graph = torch_export(model, tmp_path / "graph.onnx", opset=18, dynamo=False, dynamic=False)
    with pytest.raises(AmxError, match="dynamic batch and length"):
        optimize_model(graph, tmp_path / "out")
