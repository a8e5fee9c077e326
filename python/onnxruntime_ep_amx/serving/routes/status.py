"""How the server is, and what it holds, as text-embeddings-inference tells it."""

from importlib.metadata import version

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.routes import replies
from onnxruntime_ep_amx.serving.routes.route import Route
from onnxruntime_ep_amx.serving.routes.tei import error_body
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.task_table import TASKS

VERSION = version("onnxruntime-ep-amx")

_MODEL_TYPES = {
    "classify": "classifier",
    "rerank": "reranker",
    "embed": "embedding",
    "embed_sparse": "embedding",
}
_POOLINGS = {"lasttoken": "last_token"}


async def health(call: Call) -> replies.Health:
    """Whether the models can still run."""
    for served in call.service.models:
        served.check_health()
    return {"status": "ok"}


async def info(call: Call) -> replies.Info:
    """The first or the named model, all the models, and the limits."""
    limits = call.service.limits
    return {
        **_describe(call.model(None, TASKS)),
        "models": [_describe(each) for each in call.service.models],
        "max_concurrent_requests": limits.max_requests,
        "max_client_batch_size": limits.max_texts,
        "max_batch_tokens": limits.batch_tokens,
        "max_batch_requests": None,
        "max_queued_tokens": limits.max_queued_tokens,
        "max_queued_bytes": limits.max_queued_bytes,
        "max_replies": limits.max_replies,
        "max_body_bytes": limits.max_body_bytes,
        "auto_truncate": True,
        "tokenization_workers": len(call.service.text_threads),
        "version": VERSION,
        "sha": None,
        "docker_label": None,
    }


async def metrics(call: Call) -> Response:
    """Metrics, for Prometheus."""
    return Response(generate_latest(call.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _describe(served: ServedModel) -> replies.ModelInfo:
    model, task = served.model, served.task
    details: dict[str, object] = {}
    if task.NAME == "embed":
        details["pooling"] = "+".join(_POOLINGS.get(it, it) for it in model.manifest.pooling)
    elif task.NAME == "embed_sparse":
        details["pooling"] = "splade"
    elif task.labels:
        details["id2label"] = {str(index): label for index, label in enumerate(task.labels)}
        details["label2id"] = {label: index for index, label in enumerate(task.labels)}
    return {
        "model_id": served.name,
        "served_model_name": served.name,
        "model_sha": model.manifest.revision,
        "model_dtype": model.manifest.weights,
        "model_type": {_MODEL_TYPES.get(task.NAME, task.NAME): details},
        "max_input_length": task.max_tokens,
        "kv_cache_tokens": model.cache.capacity,
        "back_end": model.back_end,
    }


ROUTES = [
    Route("GET", "/health", health, error_body, replies.Health, needs_key=False),
    Route("GET", "/ping", health, error_body, replies.Health, needs_key=False),
    Route("GET", "/", health, error_body, replies.Health, needs_key=False, takes_prefix=False),
    Route("GET", "/info", info, error_body, replies.Info),
    Route("GET", "/metrics", metrics, error_body, str),
]
