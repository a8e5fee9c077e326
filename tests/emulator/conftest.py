import functools

import pytest

from onnxruntime_ep_amx.running.runtime import available_isas
from tests.emulator.host import build_library, run_python
from tests.support.folders import exported  # noqa: F401


@pytest.fixture(scope="session")
def python(tmp_path_factory):
    """`run_python` with the emulator."""
    if "avx2" not in available_isas():
        pytest.skip("the emulator needs AVX2")
    return functools.partial(run_python, build_library("emulator.cc", tmp_path_factory.mktemp("e")))


@pytest.fixture(scope="session")
def instructions(python, tmp_path_factory):
    return build_library("instructions.s", tmp_path_factory.mktemp("i"))
