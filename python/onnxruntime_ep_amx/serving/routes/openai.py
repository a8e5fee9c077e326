"""OpenAI's embeddings and its list of models."""

from base64 import b64encode
from typing import Any, Literal

from onnxruntime_ep_amx.serving import scoring
from onnxruntime_ep_amx.serving.endpoint import Route
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.service import Call


class _Embeddings(scoring.EmbeddingFields):
    input: Any
    encoding_format: Literal["float", "base64"] = "float"
    user: str | None = None  # For the provider's records, and we keep none.


def error_body(refusal: Refusal) -> object:
    kind = "invalid_request_error" if refusal.status < 424 else "server_error"
    return {"error": {"message": str(refusal), "type": kind, "param": None, "code": None}}


async def embeddings(call: Call) -> object:
    fields = _Embeddings.parse(call.body)
    served = call.model(fields.model, ["embed"])
    vectors = await scoring.embed(call, served, scoring.listed(fields.input), fields)
    as_text = fields.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": b64encode(vector.astype("<f4").tobytes()).decode() if as_text else vector,
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": call.tokens, "total_tokens": call.tokens}
    return {"object": "list", "model": served.name, "data": data, "usage": usage}


async def models(call: Call) -> object:
    data = [
        {"id": each.name, "object": "model", "created": 0, "owned_by": "onnxruntime-ep-amx"}
        for each in call.service.models
    ]
    return {"object": "list", "data": data}


ROUTES = [
    Route("POST", "/v1/embeddings", embeddings, error_body),
    Route("GET", "/v1/models", models, error_body),
]
