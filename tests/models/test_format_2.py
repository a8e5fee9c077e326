"""Folders of format version 2 must open in every release. Never export this one again.

It holds a tiny BERT embedder with random weights, two poolings that leave out its default prompt, a
Dense module and a length of 24. The expected vectors are sentence-transformers' in fp32, and
`bf16_error` is how far its bf16 run was from them.
"""

import json
from pathlib import Path

import numpy as np

from onnxruntime_ep_amx import Embedder
from onnxruntime_ep_amx.stored.checksums import check_weights
from tests.support.reference import relative_error

STORED = Path(__file__).with_name("format_2")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_a_stored_folder_gives_its_vectors(isa):
    assert check_weights(STORED / "embedder")
    vectors = Embedder(STORED / "embedder").encode(EXPECTED["texts"], normalize=False)
    assert relative_error(vectors, np.array(EXPECTED["vectors"])) <= EXPECTED["bf16_error"]
