"""How the server is, and what it holds, as text-embeddings-inference tells it."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from onnxruntime_ep_amx.serving.endpoint import Route
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.models import TASKS, ServedModel
from onnxruntime_ep_amx.serving.routes.tei import error_body
from onnxruntime_ep_amx.serving.service import Call

_VERSION = version("onnxruntime-ep-amx")
_MODEL_TYPES = {"classify": "classifier", "rerank": "reranker", "embed": "embedding"}


async def health(call: Call) -> object:
    """Models are checked and warmed before the application exists."""
    for served in call.service.models:
        served.check_health()
    return {"status": "ok"}


async def info(call: Call) -> object:
    limits = call.service.limits
    return _describe(call.model(None, TASKS)) | {
        "models": [_describe(each) for each in call.service.models],
        "max_concurrent_requests": limits.max_requests,
        "max_client_batch_size": limits.max_texts,
        "max_batch_tokens": limits.batch_tokens,
        "max_queued_tokens": limits.max_queued_tokens,
        "max_replies": limits.max_replies,
        "max_body_bytes": limits.max_body_bytes,
        "auto_truncate": True,
        "version": _VERSION,
    }


async def metrics(call: Call) -> Response:
    return Response(generate_latest(call.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def no_such_route(routes: Sequence[Route], _request: Request, error: Any) -> Response:
    listed = ", ".join(f"{route.method} {route.path}" for route in routes)
    body = error_body(Refusal(error.status_code, f"{error.detail}. The routes are {listed}"))
    return JSONResponse(body, error.status_code, error.headers)


def _describe(served: ServedModel) -> dict[str, object]:
    model = served.model
    details: dict[str, object] = {}
    if model.task == "embed":
        details["pooling"] = "+".join(model.manifest.pooling)
    elif model.labels:
        details["id2label"] = {str(index): label for index, label in enumerate(model.labels)}
        details["label2id"] = {label: index for index, label in enumerate(model.labels)}
    return {
        "model_id": served.name,
        "model_sha": model.manifest.revision,
        "model_dtype": model.manifest.weights,
        "model_type": {_MODEL_TYPES.get(model.task, model.task): details},
        "max_input_length": model.max_tokens,
        "kv_cache_tokens": model.cache.capacity,
        "back_end": model.back_end,
    }


ROUTES = [
    Route("GET", "/health", health, error_body, needs_key=False),
    Route("GET", "/info", info, error_body),
    Route("GET", "/metrics", metrics, error_body),
]
