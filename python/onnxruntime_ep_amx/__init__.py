"""Small language models on CPU matrix units, inside ONNX Runtime."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime_ep_amx.export import export_model as export_model
    from onnxruntime_ep_amx.optimize import optimize_model as optimize_model
    from onnxruntime_ep_amx.provider import get_ep_names as get_ep_names
    from onnxruntime_ep_amx.provider import session_options as session_options
    from onnxruntime_ep_amx.runtime import available_isas as available_isas
    from onnxruntime_ep_amx.runtime import get_library_path as get_library_path
    from onnxruntime_ep_amx.tasks import Classifier as Classifier
    from onnxruntime_ep_amx.tasks import Embedder as Embedder
    from onnxruntime_ep_amx.tasks import Prediction as Prediction
    from onnxruntime_ep_amx.tasks import Reranker as Reranker

# Each name's module is imported on first use, so that a server never loads the exporter.
_MODULES = {
    "Classifier": "tasks",
    "Embedder": "tasks",
    "Prediction": "tasks",
    "Reranker": "tasks",
    "available_isas": "runtime",
    "export_model": "export",
    "get_ep_names": "provider",
    "get_library_path": "runtime",
    "optimize_model": "optimize",
    "session_options": "provider",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
