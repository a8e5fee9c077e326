import gc
import os
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download

from onnxruntime_ep_amx.messages import log_to_standard_error

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
log_to_standard_error()


def pytest_addoption(parser):
    parser.addoption(
        "--all-models", action="store_true", help="every published model, in every way"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch makes millions of lasting objects, which the collector need not walk."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    """With `--dist loadgroup` a folder stays on one worker, and so makes its fixtures once."""
    item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        from onnxruntime_ep_amx.running.runtime import available_isas

        metafunc.parametrize("isa", available_isas(), indirect=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the user's own exports and tuning files out of the tests. The hub's files stay."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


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
