import pytest

import onnxruntime_ep_amx as amx
from tests.cli.conftest import cli  # noqa: F401
from tests.serving.servers import listening
from tests.support.retrievers import make_encoder, save_routed, save_stanford


@pytest.fixture(scope="session")
def masked(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("masked"), head="masked")


@pytest.fixture(scope="session")
def routed(tmp_path_factory, masked):
    return save_routed(tmp_path_factory.mktemp("routed"), masked)


@pytest.fixture(scope="session")
def colbert(tmp_path_factory):
    return save_stanford(tmp_path_factory.mktemp("colbert"), query_maxlen=12, doc_maxlen=40)


@pytest.fixture(scope="module")
def retrieving(routed, colbert):
    with listening(amx.create_app([f"sparse={routed}", f"colbert={colbert}"])) as client:
        yield client


@pytest.fixture
def in_fp32(tmp_path):
    return lambda model, **options: amx.export_model(model, tmp_path / "out", fuse=False, **options)
