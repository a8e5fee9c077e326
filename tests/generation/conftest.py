import pytest

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.running.model import Model
from tests.support.generating import language_model  # noqa: F401
from tests.support.tool_models import script, tool_model  # noqa: F401


@pytest.fixture
def model(language_model):  # noqa: F811
    return LanguageModel(language_model().folder, threads=1)


@pytest.fixture
def runs(monkeypatch):
    """The inputs of each run of any model."""
    seen, infer = [], Model._infer
    monkeypatch.setattr(Model, "_infer", lambda *given: seen.append(given[1]) or infer(*given))
    return seen
