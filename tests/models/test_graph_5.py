"""Graphs of version 5, whose layers are one node, must open in every release. Never export again.

The folders hold tiny models with random weights, one for each mixer. The expected outputs are
transformers' in fp32, and `bf16_error` is how far its bf16 run was from them.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_amx.stored.checksums import check_weights
from tests.support.reference import open_rows, relative_error

STORED = Path(__file__).with_name("graph_5")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("family", ["bert", "lfm2", "qwen3_5"])
def test_a_stored_folder_gives_its_outputs(isa, family):
    assert check_weights(STORED / family)
    outputs, expected = open_rows(STORED / family)(EXPECTED["rows"]), EXPECTED[family]
    assert relative_error(outputs, np.array(expected["outputs"])) <= expected["bf16_error"]
