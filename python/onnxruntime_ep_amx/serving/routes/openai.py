"""OpenAI's embeddings, its list of models and its errors."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, Literal

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving import scoring, token_ids
from onnxruntime_ep_amx.serving.bodies import Fields
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.models import ServedModel, no_such_model
from onnxruntime_ep_amx.serving.routes import replies
from onnxruntime_ep_amx.serving.routes.route import PLAIN_STATUSES, Route
from onnxruntime_ep_amx.serving.service import Call

_CODES = {
    HTTPStatus.UNAUTHORIZED: "invalid_api_key",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_exceeded",
}


class OpenAiEmbed(scoring.EmbeddingFields):
    input: scoring.TextsOrIds
    encoding_format: Literal["float", "base64"] = "float"


def error_body(refusal: Refusal) -> replies.OpenAiError:
    status = PLAIN_STATUSES.get(refusal.status, refusal.status)
    kind = "server_error" if status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        kind = "rate_limit_error"
    code = refusal.code or _CODES.get(status)
    # LangChain looks for the code in the message.
    message = f"{refusal} ({refusal.code})" if refusal.code else str(refusal)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def post(
    path: str, answer: Callable[[Call], Awaitable[Any]], reply: Any, body: type[Fields]
) -> Route:
    return Route("POST", path, answer, error_body, reply, (body,), PLAIN_STATUSES)


async def embeddings(call: Call) -> object:
    """A vector for each text, or for each list of OpenAI's token ids."""
    fields = OpenAiEmbed.parse(call.body)
    served, texts = call.model(fields.model, ["embed"]), token_ids.listed(fields.input)
    call.expect(len(texts))
    if any(map(token_ids.is_ids, texts)):
        texts = await _from_ids(call, texts, fields.model)
    vectors = await scoring.embed(call, served, texts, fields)
    encoded = scoring.as_base64(vectors) if fields.encoding_format == "base64" else list(vectors)
    data = [
        {"object": "embedding", "index": index, "embedding": embedding}
        for index, embedding in enumerate(encoded)
    ]
    usage = {"prompt_tokens": call.tokens, "total_tokens": call.tokens}
    return {"object": "list", "model": served.name, "data": data, "usage": usage}


async def models(call: Call) -> replies.Models:
    """The models that the server holds."""
    return {"object": "list", "data": [*map(_describe, call.service.models)]}


async def model(call: Call) -> replies.Model:
    """One of the models."""
    for served in call.service.models:
        if call.path_params["id"] in served.names:
            return _describe(served)
    raise no_such_model(call.service.models)


async def _from_ids(call: Call, inputs: list[Any], model_name: str | None) -> list[Any]:
    """Under any other name, LangChain sends OpenAI's ids and vLLM's clients the model's own."""
    if model_name not in token_ids.OPENAI_EMBEDDERS:
        raise AmxError(
            "Token ids are read only under the name of an OpenAI model, such as LangChain's "
            f"default, which says whose they are. {token_ids.SEND_TEXTS}"
        )
    vocabulary = await token_ids.openai_vocabulary()
    return await token_ids.as_texts(call, inputs, partial(token_ids.from_openai, vocabulary))


def _describe(served: ServedModel) -> replies.Model:
    return {"id": served.name, "object": "model", "created": 0, "owned_by": "onnxruntime-ep-amx"}


ROUTES = [
    post("/v1/embeddings", embeddings, replies.Embeddings, OpenAiEmbed),
    post("/embeddings", embeddings, replies.Embeddings, OpenAiEmbed),
    Route("GET", "/v1/models", models, error_body, replies.Models),
    Route("GET", "/v1/models/{id:path}", model, error_body, replies.Model),
]
