"""The graph of a language model, and what its folder says about generating."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored import manifest
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, read_manifest
from tests.support.checkpoints import VOCAB_SIZE, edit_config, edit_tensors, make_checkpoint
from tests.support.generating import CONFIGS, all_logits, make_language_model
from tests.support.reference import (
    FP32_TOLERANCE,
    INT8_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    relative_error,
)
from tests.support.sessions import open_raw

ROWS = random_rows([70, 1, 33])
ROWS.append(ROWS[0][:40] + ROWS[2])
STORED = Path(__file__).with_name("format_3")


def marked_inputs(side="right"):
    inputs = padded(ROWS, side)
    marks = [[int(at % 3 == 0) for at in range(len(row))] for row in ROWS]
    return inputs | {"logits_mask": padded(marks, side)["input_ids"]}


def expected_logits(checkpoint, dtype=torch.float32):
    reference = load_reference(checkpoint, dtype)
    return np.concatenate([all_logits(reference, row)[::3] for row in ROWS])


def nodes(folder, op_type):
    return [node for node in ir.load(folder / MODEL_FILE).graph if node.op_type == op_type]


@pytest.mark.parametrize("family", CONFIGS)
def test_no_further_from_fp32_than_pytorch_in_bf16(language_model, family):
    checkpoint, folder = language_model(family)
    expected = expected_logits(checkpoint)
    allowed = relative_error(expected_logits(checkpoint, torch.bfloat16), expected)
    assert relative_error(open_raw(folder)(marked_inputs("left")), expected) <= allowed
    assert not nodes(folder, "Tanh")  # ONNX Runtime's need not give a row the same bits each time.


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_the_standard_graph(language_model, family):
    checkpoint, folder = language_model(family, "fp32")
    actual = open_raw(folder)(marked_inputs())
    assert relative_error(actual, expected_logits(checkpoint)) <= FP32_TOLERANCE


def test_a_tied_head_in_int8(language_model):
    checkpoint, folder = language_model("llama", "int8")
    actual = open_raw(folder)(marked_inputs())
    assert relative_error(actual, expected_logits(checkpoint)) <= INT8_TOLERANCE


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_a_tied_head_is_stored_once_and_runs_for_marked_tokens_alone(language_model, weights):
    folder = language_model("llama", weights).folder
    graph = ir.load(folder / MODEL_FILE).graph
    (table,) = [value for value in graph.initializers.values() if len(value.uses()) == 2]
    assert [user.op_type for user in table.consumers()] == ["Embedding", "Linear"]
    assert not any(VOCAB_SIZE in value.shape for value in graph.initializers.values())
    assert graph.outputs[0].producer().op_type == "Linear"
    assert [node.inputs[2].producer().op_type for node in nodes(folder, "Layers")] == ["PackTokens"]


@pytest.mark.parametrize(("factor", "tables"), [(1, 1), (2, 2)])
def test_a_stored_copy_of_a_tied_head_counts_only_if_it_differs(tmp_path, factor, tables):
    def add_head(tensors):
        tensors["lm_head.weight"] = factor * tensors["model.embed_tokens.weight"]

    checkpoint = make_language_model(tmp_path / "in", "llama", num_hidden_layers=1)
    edit_tensors(checkpoint, add_head)
    folder = amx.export_model(checkpoint, tmp_path / "out", fuse=False)
    stored = ir.load(folder / MODEL_FILE).graph.initializers.values()
    assert sum(VOCAB_SIZE in value.shape for value in stored) == tables
    actual = open_raw(folder)(marked_inputs())
    assert relative_error(actual, expected_logits(checkpoint)) <= FP32_TOLERANCE


def test_optimize_fuses_the_standard_graph(language_model, tmp_path):
    folder = amx.optimize_model(language_model(weights="fp32").folder, tmp_path / "out")
    expected = open_raw(language_model().folder)(marked_inputs())
    np.testing.assert_array_equal(open_raw(folder)(marked_inputs()), expected)


@pytest.mark.parametrize(
    ("generation", "in_config", "ends", "said"),
    [
        ({"eos_token_id": [7, 2]}, 9, [7, 2], ""),
        ({"eos_token_id": 7}, 9, [7], "does not end a reply"),
        (None, [9, 2], [9, 2], ""),
        ({}, 9, [9], "Guess: a reply ends at the ids [9]"),
        ({}, None, [2], "Guess: a reply ends at the ids [2]"),
        ({"eos_token_id": 2, "num_beams": 1, "top_h": 0.1}, 2, [2], "sets top_h = 0.1, which"),
        ({"eos_token_id": 2, "temperature": 0.6}, 2, [2], "suggests temperature = 0.6"),
    ],
)
def test_generation_settings(tmp_path, capsys, generation, in_config, ends, said):
    checkpoint = make_language_model(tmp_path / "in", generation=generation, num_hidden_layers=1)
    edit_config(checkpoint, eos_token_id=in_config)
    if generation is None:
        (checkpoint / "generation_config.json").unlink()
    capsys.readouterr()
    folder = amx.export_model(checkpoint, tmp_path / "out", fuse=False)
    assert read_manifest(folder).end_tokens == ends
    lines = capsys.readouterr().err.splitlines()
    notes = [line for line in lines if line.startswith(("Guess", "Warning"))]
    assert [said in note for note in notes] == [True] * bool(said)


def test_what_cannot_generate_is_refused(language_model, tmp_path):
    def export(checkpoint, **options):
        amx.export_model(checkpoint, tmp_path / "out", task="generate", **options)

    with pytest.raises(AmxError, match="not causal"):
        export(make_checkpoint(tmp_path / "bert", "bert", "masked"))
    with pytest.raises(AmxError, match="without template"):
        export(language_model().checkpoint, template="{text}")
    for key, value in {"repetition_penalty": 0, "temperature": -1, "top_p": 2, "min_p": 2}.items():
        with pytest.raises(AmxError, match=f"{key} = {value}"):
            export(make_language_model(tmp_path / key, generation={key: value}))
    with pytest.raises(AmxError, match="exported to generate, not to embed"):
        amx.Embedder(language_model().folder)


def test_an_older_release_refuses_it(language_model, monkeypatch):
    folder = language_model().folder
    assert nodes(folder, "CheckVersion")[0].attributes.get_int("version") > 2
    monkeypatch.setattr(manifest, "FORMAT_VERSION", 2)
    with pytest.raises(AmxError, match="upgrade"):
        read_manifest(folder)


def test_a_folder_of_format_3_gives_its_logits(isa):
    """Never export this one again. It is a tiny Llama with random weights and a tied head.

    The expected values are transformers' in fp32, and `bf16_error` is how far its bf16 run was.
    """
    expected = json.loads((STORED / "expected.json").read_text())
    assert check_weights(STORED / "generator")
    inputs = padded([expected["ids"]])
    logits = open_raw(STORED / "generator")(inputs | {"logits_mask": inputs["attention_mask"]})
    assert relative_error(logits[-1], np.array(expected["logits"])) <= expected["bf16_error"]
    assert amx.Generator(STORED / "generator").generate(expected["prompt"], 8) == expected["reply"]
