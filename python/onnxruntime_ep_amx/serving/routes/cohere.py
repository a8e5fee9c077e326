"""Cohere's embed and rerank, in both versions. Jina's rerank is the first."""

import uuid
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.serving import scoring
from onnxruntime_ep_amx.serving.bodies import Many, described_as
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.routes import replies
from onnxruntime_ep_amx.serving.routes.route import PLAIN_STATUSES, Route
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.prompts import Role, prompt_for
from onnxruntime_ep_amx.text.tokenizing import CUT_WORD_TOKENS, TextTokenizer
from onnxruntime_ep_amx.text.truncation import TextCutter

InputType = Literal["search_query", "search_document", "classification", "clustering"]
EmbeddingType = Literal["float", "base64", "int8", "uint8", "binary", "ubinary"]

_ROLES: dict[InputType, Role] = {
    "search_query": "query",
    "search_document": "document",
    "classification": "classification",
    "clustering": "clustering",
}
_SIDES: dict[str | None, Side] = {"START": "left", "END": "right"}
_MOST_RANK_FIELDS = 64
_FURTHER_TYPE_BYTES = 16  # For each number, beyond what the call counts for one type.


def _int8(vectors: Floats) -> NDArray[np.int16]:
    """One scale for all unit vectors, so that those of any two requests can be compared."""
    return np.asarray(np.rint(vectors * 127), np.int16)


def _bits(vectors: Floats) -> NDArray[np.int16]:
    return np.packbits(vectors > 0, axis=1).astype(np.int16)


_CONVERSIONS: dict[EmbeddingType, Callable[[Floats], object]] = {
    "float": np.asarray,
    "base64": scoring.as_base64,
    "int8": _int8,
    "uint8": lambda vectors: _int8(vectors) + 128,
    "binary": lambda vectors: _bits(vectors) - 128,
    "ubinary": _bits,
}


class CohereEmbed(scoring.ModelFields):
    NEUTRAL: ClassVar = {"images": []}
    texts: Many[str] | None = None
    inputs: Many[dict[str, Any]] | None = None
    input_type: InputType | None = None
    embedding_types: Many[EmbeddingType] | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    max_tokens: PositiveInt | None = None
    output_dimension: int | None = None
    instruction: str | None = None
    prompt_name: str | None = None


class CohereRerank(scoring.RerankFields):
    NEUTRAL: ClassVar = {"relevant_spans": {"mode": "disabled"}}
    IGNORED: ClassVar = ("max_chunks_per_doc",)  # A document is one chunk, which any limit allows.
    documents: list[Annotated[Any, described_as(scoring.JsonText | dict[str, Any])]]
    rank_fields: Many[str] | None = None
    max_tokens_per_doc: PositiveInt | None = None


def error_body(refusal: Refusal) -> replies.CohereError:
    return {"message": str(refusal)}


async def embed_v1(call: Call) -> object:
    """A vector for each text: of floats, or else in each of `embedding_types`."""
    fields = CohereEmbed.parse(call.body)
    return await _embed(call, fields, fields.embedding_types or [])


async def embed_v2(call: Call) -> object:
    """A vector for each text, in each of `embedding_types`."""
    fields = CohereEmbed.parse(call.body)
    return await _embed(call, fields, fields.embedding_types or ["float"])


async def rerank(call: Call) -> object:
    """The documents by relevance, from 0 to 1."""
    fields = CohereRerank.parse(call.body)
    served, names = call.model(fields.model, ["rerank"]), fields.rank_fields or ["text"]
    call.expect(len(fields.documents))
    if len(names) > _MOST_RANK_FIELDS:
        raise AmxError(f"rank_fields has more than {_MOST_RANK_FIELDS} names")
    documents = [each if isinstance(each, dict) else {"text": each} for each in fields.documents]
    texts: list[Any] = await call.compute(list, (_ranked_text(it, names) for it in documents))
    # Some clients always send a large one, which the model's own limit makes idle.
    if (most := fields.max_tokens_per_doc) and most < served.task.max_tokens:
        tokenizer = served.model.tokenizer
        texts = [await call.compute(_first_tokens, tokenizer, text, most) for text in texts]
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": documents[index]} if fields.return_documents else {})
        for index, score in await scoring.rerank(call, served, texts, fields)
    ]
    return {
        "id": str(uuid.uuid4()),
        "model": served.name,
        "results": results,
        "usage": {"total_tokens": call.tokens},  # Jina's.
        "meta": _meta(call, search_units=1),
    }


async def _embed(call: Call, fields: CohereEmbed, types: list[EmbeddingType]) -> object:
    served = call.model(fields.model, ["embed"])
    if fields.texts and fields.inputs:
        raise AmxError("Give texts or inputs, not both")
    call.expect(len(fields.texts or fields.inputs or []))
    texts = fields.texts or [*map(_input_text, fields.inputs or [])]
    types = [*dict.fromkeys(types)]
    call.reserve_bytes(len(types[1:]) * len(texts) * served.model.width * _FURTHER_TYPE_BYTES)
    instruction, prompt_name = fields.instruction, fields.prompt_name
    if fields.input_type:
        role, manifest = _ROLES[fields.input_type], served.model.manifest
        instruction, prompt_name = prompt_for(role, manifest, instruction, prompt_name)
    options = scoring.EmbeddingFields(
        prompt_cache_key=fields.prompt_cache_key,
        cache_salt=fields.cache_salt,
        instruction=instruction,
        prompt_name=prompt_name,
        truncate=fields.truncate != "NONE",
        truncation_direction=_SIDES.get(fields.truncate),
        dimensions=fields.output_dimension,
    )
    vectors = await scoring.embed(call, served, texts, options, fields.max_tokens)
    by_type = await call.compute(lambda: {name: _CONVERSIONS[name](vectors) for name in types})
    return {
        "id": str(uuid.uuid4()),
        "response_type": "embeddings_by_type" if types else "embeddings_floats",
        "embeddings": by_type or vectors,
        "texts": texts,
        "meta": _meta(call, input_tokens=call.tokens),
    }


def _input_text(given: dict[str, Any]) -> str:
    parts = given.get("content")
    if not isinstance(parts, list) or not all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        raise AmxError("An input's content must be a list of parts that hold text, and no image")
    return "\n".join(part["text"] for part in parts)


def _ranked_text(document: dict[str, Any], names: list[str]) -> Any:
    """Several fields are lines of `name: value`, as Cohere advises for structured documents."""
    values = {name: document[name] for name in names if document.get(name) is not None}
    if not values:
        raise AmxError(f"A document that is an object needs the field {names[0]:.60}")
    if len(names) == 1:
        return values[names[0]]
    return "\n".join(f"{name}: {value}" for name, value in values.items())


def _first_tokens(tokenizer: TextTokenizer, text: object, count: int) -> str:
    if not isinstance(text, str):
        raise AmxError("With max_tokens_per_doc, a document's text must be a string")
    clipped = tokenizer.clip(text, count + CUT_WORD_TOKENS, "right")
    return TextCutter(tokenizer, count, "right").to_limit(clipped)


def _meta(call: Call, **billed_units: int) -> replies.CohereMeta:
    return {"billed_units": billed_units, "tokens": {"input_tokens": call.tokens}}


ROUTES = [
    Route("POST", path, answer, error_body, reply, (fields,), PLAIN_STATUSES)
    for path, answer, reply, fields in (
        ("/v1/embed", embed_v1, replies.CohereEmbeddings, CohereEmbed),
        ("/v2/embed", embed_v2, replies.CohereEmbeddings, CohereEmbed),
        ("/v1/rerank", rerank, replies.CohereRanks, CohereRerank),
        ("/v2/rerank", rerank, replies.CohereRanks, CohereRerank),
    )
]
