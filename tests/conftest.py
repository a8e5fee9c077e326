import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from onnxruntime_ep_amx.runtime import available_isas

        metafunc.parametrize("isa", available_isas(), indirect=True)


@pytest.fixture
def isa(request, monkeypatch):
    """Each back end that this machine can run, forced on the sessions that the test opens."""
    monkeypatch.setenv("ORT_AMX_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small causal model with real weights, in the hub cache."""
    files = ["config.json", "*.safetensors", "tokenizer*.json", "special_tokens_map.json"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=files))
