"""The snippets of a page of the manual, and the models that they are run on."""

import re
from pathlib import Path

import pytest
import torch

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_checkpoint

ROOT = Path(__file__).parents[2]
# Wide enough that the provider takes GEMMs of the unfused graph.
WIDE = {"hidden_size": 264, "intermediate_size": 280, "num_hidden_layers": 1, "pad_token_id": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("integration")
    checkpoint = make_checkpoint(root / "checkpoint", dtype=torch.float32, **WIDE)
    amx.export_model(checkpoint, root / "exported")
    amx.export_model(checkpoint, root / "unfused", fuse=False)
    return root


def snippets(page):
    """The language and the code of each."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
