import shutil

import pytest

from tests.support.checkpoints import make_checkpoint
from tests.support.folders import exported  # noqa: F401


@pytest.fixture(scope="package")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    return {head: make_checkpoint(folder / head, head=head) for head in ("score", "causal")}


@pytest.fixture
def classifier(originals, tmp_path):
    """A sequence classifier's folder, for the test to change."""
    return shutil.copytree(originals["score"], tmp_path / "classifier")


@pytest.fixture
def causal(originals, tmp_path):
    """A causal model's folder, for the test to change."""
    return shutil.copytree(originals["causal"], tmp_path / "causal")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
