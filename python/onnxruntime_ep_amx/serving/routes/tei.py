"""The routes of text-embeddings-inference, which huggingface_hub speaks too, and /tag."""

from collections.abc import Iterator
from http import HTTPStatus
from itertools import accumulate, chain
from typing import Any, ClassVar, Literal, cast

from pydantic import PositiveInt

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, unit_length
from onnxruntime_ep_amx.running.tagger import Tagger
from onnxruntime_ep_amx.serving import scoring, zero_shot
from onnxruntime_ep_amx.serving.bodies import Fields
from onnxruntime_ep_amx.serving.endpoint import Route
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.models import TASKS
from onnxruntime_ep_amx.serving.routes import cohere
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from onnxruntime_ep_amx.text.windows import whole_texts

_ERROR_TYPES = {
    HTTPStatus.BAD_REQUEST: "Empty",
    HTTPStatus.UNAUTHORIZED: "Unauthorized",
    HTTPStatus.FAILED_DEPENDENCY: "Backend",
    HTTPStatus.TOO_MANY_REQUESTS: "Overloaded",
    HTTPStatus.INTERNAL_SERVER_ERROR: "Backend",
    HTTPStatus.SERVICE_UNAVAILABLE: "Unhealthy",
}


class _Embed(scoring.EmbeddingFields):
    NEUTRAL: ClassVar = {"encoding_format": "float"}
    inputs: Any


class _Sentences(Fields):
    source_sentence: Any
    sentences: list[Any]


class _Similarity(scoring.EmbeddingFields):
    inputs: dict[str, Any]


class _Predict(zero_shot.LabelFields):
    inputs: Any
    raw_scores: bool = False
    top_k: PositiveInt | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class _Rerank(scoring.TextFields):
    query: Any
    texts: list[Any]
    raw_scores: bool = False
    return_text: bool = False


class _Tag(Fields):
    NEUTRAL: ClassVar = {"aggregation_strategy": "first", "ignore_labels": ["O"]}
    model: str | None = None
    inputs: Any


class _Tokenize(Fields):
    model: str | None = None
    inputs: Any
    add_special_tokens: bool = True


def error_body(refusal: Refusal) -> object:
    return {"error": str(refusal), "error_type": _ERROR_TYPES.get(refusal.status, "Validation")}


async def embed(call: Call) -> object:
    fields = _Embed.parse(_flattened(call.body))
    served = call.model(fields.model, ["embed"])
    return await scoring.embed(call, served, scoring.listed(fields.inputs), fields)


async def similarity(call: Call) -> object:
    fields = _Similarity.parse(_flattened(call.body))
    inputs, served = _Sentences.parse(fields.inputs), call.model(fields.model, ["embed"])
    vectors = await scoring.embed(call, served, [inputs.source_sentence, *inputs.sentences], fields)
    vectors = vectors if fields.normalize else unit_length(vectors)
    return (vectors[1:] * vectors[0]).sum(1)


async def predict(call: Call, *, always_nested: bool = False) -> object:
    fields = _Predict.parse(_flattened(call.body))
    served, model = await zero_shot.classifier(call, fields)
    given = fields.inputs
    is_batch = isinstance(given, list) and all(isinstance(each, list) for each in given)
    call.expect(len(given) if is_batch else 1, fields.instruction)
    inputs = [scoring.listed(each) for each in (given if is_batch else [given])]
    if not is_batch and len(inputs[0]) > 2:
        raise AmxError("[a, b] is one pair of texts: write a batch as [[a], [b], [c]]")
    logits = await scoring.run_texts(call, served, model, inputs, fields)

    function = fields.function_to_apply
    if fields.raw_scores or function == "none":
        scores = logits
    else:
        scores = SCORE_FUNCTIONS[function](logits) if function else model.scores(logits)
    ranked = [
        [{"label": model.labels[index], "score": score} for index, score in best[: fields.top_k]]
        for best in map(scoring.best_first, scores)
    ]
    return ranked if is_batch or always_nested else ranked[0]


async def rerank(call: Call) -> object:
    if "documents" in call.body:
        return await cohere.rerank(call)
    fields = _Rerank.parse(call.body)
    ranked = await scoring.rerank(call, fields.query, fields.texts, fields, raw=fields.raw_scores)
    return [
        {"index": index, "score": score}
        | ({"text": fields.texts[index]} if fields.return_text else {})
        for index, score in ranked
    ]


async def tag(call: Call) -> object:
    fields = _Tag.parse(_flattened(call.body))
    served, texts = call.model(fields.model, ["tag"]), scoring.listed(fields.inputs)
    tagger = cast(Tagger, served.model)
    call.expect(len(texts))
    rows = await call.encode([[text] for text in texts], tagger.encode)
    split = await call.compute(lambda: [list(tagger.windows.split(row)) for row in rows])
    scores = await call.run(served, tagger, [*chain.from_iterable(split)])
    found = [
        [
            {
                "entity_group": entity.label,
                "score": entity.score,
                "word": text[entity.start : entity.end],
                "start": entity.start,
                "end": entity.end,
            }
            for entity in entities
        ]
        for text, entities in zip(
            texts, await call.compute(tagger.join_windows, split, scores), strict=True
        )
    ]
    return found if isinstance(fields.inputs, list) else found[0]


async def own_task(call: Call) -> object:
    """huggingface_hub posts every task to the bare URL."""
    if "query" in call.body:
        return await rerank(call)
    if isinstance(call.body.get("inputs"), dict):
        return await similarity(call)
    if _flattened(call.body).keys() & {"labels", "candidate_labels"}:
        return await predict(call)
    name = call.body.get("model")
    served = call.model(name if isinstance(name, str) else None, ["embed", "classify", "tag"])
    call.body["model"] = served.name
    if "classify" in served.tasks:
        return await predict(call, always_nested=True)
    return await (tag if "tag" in served.tasks else embed)(call)


async def tokenize(call: Call) -> object:
    fields = _Tokenize.parse(call.body)
    tokenizer = call.model(fields.model, TASKS).model.encoder.tokenizer
    texts = scoring.listed(fields.inputs)
    call.expect(len(texts))
    rows = await call.encode([[text] for text in texts], lambda some: whole_texts(tokenizer, some))
    return await call.compute(
        lambda: [
            list(_tokens(tokenizer, text, row, is_framed=fields.add_special_tokens))
            for text, row in zip(texts, rows, strict=True)
        ]
    )


def _tokens(
    tokenizer: TextTokenizer, text: str, row: Encoded, *, is_framed: bool
) -> Iterator[object]:
    """These offsets count bytes of UTF-8."""

    def special(ids: list[int]) -> Iterator[object]:
        for id in ids if is_framed else []:
            spelling = tokenizer.token(id)
            yield {"id": id, "text": spelling, "special": True, "start": None, "stop": None}

    offsets = [0, *accumulate(len(character.encode()) for character in text)]
    yield from special(tokenizer.frames[1].opening)
    for id, (start, end, _) in zip(row.ids, row.spans, strict=True):
        place = {"start": offsets[start], "stop": offsets[end]}
        yield {"id": id, "text": text[start:end], "special": False, **place}
    yield from special(tokenizer.frames[1].closing)


def _flattened(body: dict[str, Any]) -> dict[str, Any]:
    """huggingface_hub puts some tasks' options under `parameters`."""
    if not isinstance(body.get("parameters"), dict):
        return body
    return {**body, "parameters": None, **body["parameters"]}


ROUTES = [
    Route("POST", "/embed", embed, error_body),
    Route("POST", "/similarity", similarity, error_body),
    Route("POST", "/predict", predict, error_body),
    Route("POST", "/rerank", rerank, error_body),
    Route("POST", "/tag", tag, error_body),
    Route("POST", "/tokenize", tokenize, error_body),
    Route("POST", "/", own_task, error_body),
]
