"""Folders of format version 4 must open in every release. Never export this one again.

It holds a tiny BERT cross-encoder with random weights, one logit and a length of 600. The expected
logits are transformers' in fp32, and `bf16_error` is how far its bf16 run was from them.
"""

import json
from pathlib import Path

import numpy as np

from onnxruntime_ep_amx import Reranker
from onnxruntime_ep_amx.stored.checksums import check_weights
from tests.support.reference import relative_error

STORED = Path(__file__).with_name("format_4")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_stored_folder_gives_its_logits(isa):
    assert check_weights(STORED / "reranker")
    documents = [text * times for text, times in EXPECTED["documents"]]
    logits = Reranker(STORED / "reranker").score(EXPECTED["query"], documents, raw=True)
    assert relative_error(np.array(logits), np.array(EXPECTED["logits"])) <= EXPECTED["bf16_error"]
