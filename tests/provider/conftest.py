import pytest
import torch

import onnxruntime_ep_amx as amx
from bench.harness.machine import cpu_flags
from onnxruntime_ep_amx import _native
from tests.support.checkpoints import make_checkpoint
from tests.support.folders import exported  # noqa: F401

# Wide enough that the provider takes GEMMs of the unfused graph.
WIDE = {"hidden_size": 264, "intermediate_size": 280, "num_hidden_layers": 1, "pad_token_id": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("integration")
    checkpoint = make_checkpoint(root / "checkpoint", dtype=torch.float32, **WIDE)
    amx.export_model(checkpoint, root / "exported")
    amx.export_model(checkpoint, root / "unfused", fuse=False)
    return root


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    monkeypatch.setenv("ORT_AMX_SMALL_MODELS", "1")


@pytest.fixture
def outruns_stock(request):
    """Skips where the back end is no faster than ONNX Runtime, and so takes no standard node."""
    if "isa" in request.fixturenames:
        request.getfixturevalue("isa")
    isa = _native.selected_isa()
    too_narrow = isa in ("avxvnni", "avx2") and "avx512f" in cpu_flags()
    if _native.isa_types(isa)["bf16"] == "fp32" or too_narrow:
        pytest.skip(f"here, {isa} leaves standard GEMMs to the CPU provider")
