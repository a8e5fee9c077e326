"""Small transformer models on CPU matrix units, inside ONNX Runtime."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from onnxruntime_ep_amx import task_table

if TYPE_CHECKING:
    from onnxruntime_ep_amx.dropin.patching import accelerate as accelerate
    from onnxruntime_ep_amx.dropin.session import InferenceSession as InferenceSession
    from onnxruntime_ep_amx.export import export_model as export_model
    from onnxruntime_ep_amx.running.provider import get_ep_names as get_ep_names
    from onnxruntime_ep_amx.running.provider import session_options as session_options
    from onnxruntime_ep_amx.running.runtime import available_isas as available_isas
    from onnxruntime_ep_amx.running.runtime import get_library_path as get_library_path
    from onnxruntime_ep_amx.serving.app import create_app as create_app
    from onnxruntime_ep_amx.tasks.answer import Answer as Answer
    from onnxruntime_ep_amx.tasks.answer import QuestionAnswerer as QuestionAnswerer
    from onnxruntime_ep_amx.tasks.classify import Classifier as Classifier
    from onnxruntime_ep_amx.tasks.classify import Prediction as Prediction
    from onnxruntime_ep_amx.tasks.classify_image import ImageClassifier as ImageClassifier
    from onnxruntime_ep_amx.tasks.embed import Chunk as Chunk
    from onnxruntime_ep_amx.tasks.embed import Embedder as Embedder
    from onnxruntime_ep_amx.tasks.embed_image import ImageEmbedder as ImageEmbedder
    from onnxruntime_ep_amx.tasks.embed_sparse import SparseEmbedder as SparseEmbedder
    from onnxruntime_ep_amx.tasks.embed_sparse import SparseVector as SparseVector
    from onnxruntime_ep_amx.tasks.embed_tokens import MultiVectorEmbedder as MultiVectorEmbedder
    from onnxruntime_ep_amx.tasks.generate import Generator as Generator
    from onnxruntime_ep_amx.tasks.rerank import Reranker as Reranker
    from onnxruntime_ep_amx.tasks.tag import Entity as Entity
    from onnxruntime_ep_amx.tasks.tag import TokenClassifier as TokenClassifier
    from onnxruntime_ep_amx.tools.fitting.run import fit_classifier as fit_classifier
    from onnxruntime_ep_amx.tools.optimize import optimize_model as optimize_model

# ONNX Runtime reads this once, as it is imported. After that, only its function stops the events.
if not os.getenv("ORT_DISABLE_TELEMETRY"):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if _onnxruntime := sys.modules.get("onnxruntime"):
        _onnxruntime.disable_telemetry_events()

# Each name's module is imported on first use, so that a server never loads the exporter.
_MODULES = {
    **{name: f"tasks.{task}" for task, entry in task_table.TASKS.items() for name in entry.public},
    "InferenceSession": "dropin.session",
    "accelerate": "dropin.patching",
    "available_isas": "running.runtime",
    "create_app": "serving.app",
    "export_model": "export",
    "fit_classifier": "tools.fitting.run",
    "get_ep_names": "running.provider",
    "get_library_path": "running.runtime",
    "optimize_model": "tools.optimize",
    "session_options": "running.provider",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("onnxruntime-ep-amx")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
