"""Cohere's rerank, in both versions. Jina's is the first."""

import uuid
from typing import Any, ClassVar

from pydantic import PositiveInt

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving import scoring
from onnxruntime_ep_amx.serving.endpoint import Route
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.service import Call


class _Rerank(scoring.TextFields):
    NEUTRAL: ClassVar = {"rank_fields": ["text"], "max_chunks_per_doc": 1, "priority": 0}
    query: Any
    documents: list[Any]
    top_n: PositiveInt | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None


def error_body(refusal: Refusal) -> object:
    return {"message": str(refusal)}


async def rerank(call: Call) -> object:
    fields = _Rerank.parse(call.body)
    served = call.model(fields.model, ["rerank"])
    # Some clients always send a large one, which the model's own limit makes idle.
    if (
        fields.max_tokens_per_doc is not None
        and fields.max_tokens_per_doc < served.model.max_tokens
    ):
        raise AmxError(
            "The option max_tokens_per_doc is not supported below the model's limit of "
            f"{served.model.max_tokens}"
        )
    documents = [each if isinstance(each, dict) else {"text": each} for each in fields.documents]
    if not all("text" in each for each in documents):
        raise AmxError("A document that is an object needs the field text")
    ranked = await scoring.rerank(call, fields.query, [each["text"] for each in documents], fields)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": documents[index]} if fields.return_documents else {})
        for index, score in ranked[: fields.top_n]
    ]
    usage = {"total_tokens": call.tokens}
    return {"id": str(uuid.uuid4()), "model": served.name, "results": results, "usage": usage}


ROUTES = [Route("POST", path, rerank, error_body) for path in ("/v1/rerank", "/v2/rerank")]
