import logging
import shutil

import onnx
import pytest
import torch

from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.running.runtime import selected_isa
from onnxruntime_ep_amx.running.sessions import warn_once
from tests.dropin.models import NAMES, batch, ours
from tests.support.checkpoints import make_model


class Outputs(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(**dict(zip(NAMES, inputs, strict=True))).to_tuple()


@pytest.fixture(scope="session")
def outruns_portable():
    if selected_isa() == "portable":
        pytest.skip("the portable back end is left to stock ONNX Runtime")


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, outruns_portable):
    """A folder with `bert.onnx`, and a cache that holds its fused graph."""
    folder = tmp_path_factory.mktemp("dropin")
    path, axes = folder / "bert.onnx", {0: "batch_size", 1: "sequence_length"}
    with pytest.warns():  # That this exporter is the older one.
        torch.onnx.export(
            Outputs(make_model("bert", "none", num_hidden_layers=1)).eval(),
            tuple(map(torch.tensor, batch().values())),
            path,
            input_names=list(NAMES),
            output_names=["last_hidden_state", "pooler_output"],
            dynamic_axes=dict.fromkeys((*NAMES, "last_hidden_state"), axes)
            | {"pooler_output": {0: "batch_size"}},
            opset_version=14,
            dynamo=False,
        )
    model = onnx.load(path)
    model.doc_string, model.graph.doc_string, model.model_version = "A model", "A graph", 7
    onnx.helper.set_model_props(model, {"labels": "a,b"})
    onnx.save(model, path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        ours(path)
    return folder


@pytest.fixture
def bert(prepared, tmp_path, monkeypatch):
    """A copy of that graph, with a copy of that cache."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "bert.onnx"


@pytest.fixture
def notices(caplog):
    """A function that gives the warnings so far."""
    warn_once.cache_clear()
    return lambda: [
        record.message
        for record in caplog.records
        if record.levelno >= logging.WARNING and record.name == log.name
    ]
