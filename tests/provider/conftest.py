import pytest

from bench.harness.machine import cpu_flags
from onnxruntime_ep_amx import _native
from tests.provider.pages import folders  # noqa: F401
from tests.support.folders import exported  # noqa: F401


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
