from contextlib import ExitStack

import pytest

import onnxruntime_ep_amx as amx
from tests.serving.servers import listening
from tests.support.checkpoints import edit_config, make_checkpoint, make_tagger
from tests.support.declaring import CHAT_TEMPLATE
from tests.support.folders import exported  # noqa: F401
from tests.support.generating import language_model  # noqa: F401
from tests.support.tool_models import script, tool_model  # noqa: F401


@pytest.fixture(scope="session")
def folders(exported, language_model, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("served")
    tagger = make_tagger(root / "tagger", ["O", "B-PER", "I-PER", "B-LOC"])
    spans = make_checkpoint(root / "spans", "bert", "span")
    chatting = make_checkpoint(root / "chatting")
    edit_config(chatting, "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    return {
        "embedder": exported("embedder").folder,
        "classifier": amx.export_model(chatting, root / "classifier"),
        "reranker": exported("reranker").folder,
        "tagger": amx.export_model(tagger, root / "entities", max_tokens=24),
        "answerer": amx.export_model(spans, root / "answers", max_tokens=40),
        "generator": language_model().folder,
    }


@pytest.fixture(scope="session")
def server(folders):
    """One server of all the models."""
    app = amx.create_app([f"{name}={folder}" for name, folder in folders.items()], threads=1)
    with listening(app) as client:
        yield client


@pytest.fixture
def start():
    """Starts a server that ends with the test. Its client also has the `service`."""
    with ExitStack() as servers:

        def start(models, **settings):
            app = amx.create_app(models, threads=1, **settings)
            client = servers.enter_context(listening(app))
            client.service = app.state.service
            return client

        yield start
