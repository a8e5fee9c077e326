"""Folders of format version 1 must open in every release. Never export these again.

They hold a tiny Qwen3 classifier with random weights, attention biases and a template. The
expected logits are transformers' in fp32, and `bf16_error` is how far its bf16 run was from them.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from onnxruntime_ep_amx import Classifier
from onnxruntime_ep_amx.stored.manifest import parse_manifest
from onnxruntime_ep_amx.text.encoding import Encoder
from tests.support.reference import INT8_TOLERANCE, padded, relative_error
from tests.support.sessions import open_raw

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
TOLERANCES = {"bf16": EXPECTED["bf16_error"], "int8": INT8_TOLERANCE}


@pytest.mark.parametrize("weights", TOLERANCES)
def test_a_stored_folder_gives_its_logits(isa, weights):
    logits = open_raw(STORED / weights)(padded(EXPECTED["input_ids"]))
    assert relative_error(logits, np.array(EXPECTED["logits"])) <= TOLERANCES[weights]

    predictions = Classifier(STORED / weights).predict(EXPECTED["texts"])
    scores = [list(prediction.scores.values()) for prediction in predictions]
    softmax = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(scores, softmax, rtol=1e-5)


@pytest.mark.parametrize("case", json.loads((STORED / "prompts.json").read_text()), ids=range(6))
def test_a_migrated_manifest_lays_texts_out(case):
    """A template's ids are those of release 0.1. Without one, the tokenizer's own cut is right."""
    stored = {"format_version": 1, "max_tokens": 25} | case
    encoder = Encoder(STORED / "bf16/tokenizer.json", parse_manifest(stored, {}, "folder"))
    (row,) = encoder.encode([case["texts"]], case["instruction"])
    expected = case["ids"]
    if case["template"] is None and case["instruction"] is None:
        tokenizer = Tokenizer.from_file(str(STORED / "bf16/tokenizer.json"))
        tokenizer.encode_special_tokens = True
        tokenizer.enable_truncation(25)
        expected = tokenizer.encode(*case["texts"]).ids
    assert (row.ids, row.truncated) == (expected, case["truncated"])
