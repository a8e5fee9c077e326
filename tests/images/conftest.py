import pytest

import onnxruntime_ep_amx as amx
from tests.cli.conftest import cli  # noqa: F401
from tests.support.images import make_image_checkpoint


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return make_image_checkpoint(tmp_path_factory.mktemp("vit"), "vit")


@pytest.fixture(scope="session")
def dinov2(tmp_path_factory):
    return make_image_checkpoint(tmp_path_factory.mktemp("dinov2"), "dinov2", head=False)


@pytest.fixture(scope="session")
def classifier(vit):
    return amx.ImageClassifier(vit)


@pytest.fixture(scope="session")
def embedder(dinov2):
    return amx.ImageEmbedder(dinov2)
