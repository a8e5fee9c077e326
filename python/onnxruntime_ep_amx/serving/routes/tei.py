"""The routes of text-embeddings-inference, which huggingface_hub speaks too, /tag and /answer."""

from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats, unit_length
from onnxruntime_ep_amx.serving import scoring, token_ids, zero_shot
from onnxruntime_ep_amx.serving.bodies import Fields, Many, described_as
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.routes import cohere, replies
from onnxruntime_ep_amx.serving.routes.route import Route
from onnxruntime_ep_amx.serving.scoring import JsonText
from onnxruntime_ep_amx.serving.service import Call, Result
from onnxruntime_ep_amx.tasks.answer import MAX_ANSWER_TOKENS, AnswerOptions, AnswerTask
from onnxruntime_ep_amx.tasks.base.roles import RoleTask
from onnxruntime_ep_amx.tasks.embed_sparse import SparseTask, SparseVector
from onnxruntime_ep_amx.tasks.embed_tokens import MultiVectorTask
from onnxruntime_ep_amx.tasks.tag import TagOptions, TagTask

_ERROR_TYPES = {
    HTTPStatus.BAD_REQUEST: "Empty",
    HTTPStatus.UNAUTHORIZED: "Unauthorized",
    HTTPStatus.FORBIDDEN: "Unauthorized",
    HTTPStatus.FAILED_DEPENDENCY: "Backend",
    HTTPStatus.TOO_MANY_REQUESTS: "Overloaded",
    HTTPStatus.INTERNAL_SERVER_ERROR: "Backend",
    HTTPStatus.SERVICE_UNAVAILABLE: "Unhealthy",
}
_OBJECT_BYTES = 320  # A label or an entity of a reply: as a dict, and in JSON.
_SCORE_BYTES = 16  # A label's logit and score, on their way there.


class _HubFields(Fields):
    parameters: dict[str, Any] | None = Field(None, description="May hold any of the other fields")

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        return super().parse(_flattened(body))


class Embed(_HubFields, scoring.EmbeddingFields):
    IGNORED: ClassVar = ("encoding_format",)  # huggingface_hub may send it, and reads only floats.
    inputs: scoring.TextsOrIds


class EmbedApart(_HubFields, scoring.TextFields):
    """The prompt's name `query` makes the inputs queries, with a query's length and route."""

    inputs: scoring.TextsOrIds


class Sentences(Fields):
    source_sentence: scoring.OneText
    sentences: list[scoring.OneText]


class Similarity(_HubFields, scoring.EmbeddingFields):
    inputs: Annotated[dict[str, Any], described_as(Sentences)]


class Predict(_HubFields, zero_shot.LabelFields):
    inputs: Annotated[Any, described_as(JsonText | list[JsonText] | list[list[JsonText]])]
    raw_scores: bool = False
    top_k: PositiveInt | None = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = None


class Rerank(scoring.RerankFields):
    texts: list[scoring.OneText]
    return_text: bool = False


class Tag(_HubFields, scoring.ModelFields):
    NEUTRAL: ClassVar = {"aggregation_strategy": "first"}
    IGNORED: ClassVar = ("truncate", "truncation_direction")  # No text is too long.
    inputs: scoring.Strings
    ignore_labels: Many[str] = Field(["O"])


class Question(Fields):
    question: str
    context: scoring.Strings


class Ask(_HubFields, scoring.ModelFields):
    NEUTRAL: ClassVar = {"top_k": 1, "align_to_words": True}
    inputs: Annotated[dict[str, Any], described_as(Question)]
    max_answer_len: PositiveInt = MAX_ANSWER_TOKENS
    handle_impossible_answer: bool = False


def error_body(refusal: Refusal) -> replies.TeiError:
    return {"error": str(refusal), "error_type": _ERROR_TYPES.get(refusal.status, "Validation")}


def post(
    path: str, answer: Callable[[Call], Awaitable[Any]], reply: Any, *bodies: type[Fields]
) -> Route:
    return Route("POST", path, answer, error_body, reply, bodies)


async def embed(call: Call) -> object:
    """A vector for each text, or for each list of the model's own token ids."""
    fields = Embed.parse(call.body)
    served = call.model(fields.model, ["embed"])
    return await scoring.embed(call, served, await _texts(call, served, fields.inputs), fields)


async def embed_sparse(call: Call) -> object:
    """The values of each text's sparse vector, by rising index."""
    vectors = await _embed_apart(call, SparseTask)
    call.reserve_bytes(sum(len(vector.values) for vector in vectors) * _OBJECT_BYTES)

    def values(vector: SparseVector) -> list[dict[str, Any]]:
        pairs = zip(vector.indices.tolist(), vector.values, strict=True)
        return [{"index": index, "value": value} for index, value in pairs]

    return await call.compute(list, map(values, vectors))


async def embed_all(call: Call) -> object:
    """A multi-vector model's vectors for the tokens of each text."""
    return await _embed_apart(call, MultiVectorTask)


async def _embed_apart(call: Call, kind: type[RoleTask[Any, Result]]) -> Result:
    fields = EmbedApart.parse(call.body)
    served = call.model(fields.model, [kind.NAME])
    inputs = [[text] for text in await _texts(call, served, fields.inputs)]
    call.expect(len(inputs), fields.instruction)
    return await scoring.run_texts(call, served, served.as_task(kind), inputs, fields)


async def _texts(call: Call, served: ServedModel, inputs: Any) -> list[Any]:
    call.expect(len(texts := token_ids.listed(inputs)))
    if not any(map(token_ids.is_ids, texts)):
        return texts
    from_own = partial(token_ids.from_own, served.model.tokenizer)
    return await token_ids.as_texts(call, texts, from_own)


async def similarity(call: Call) -> object:
    """The cosine of each sentence with the source sentence."""
    fields = Similarity.parse(call.body)
    inputs, served = Sentences.parse(fields.inputs), call.model(fields.model, ["embed"])
    call.expect(len(inputs.sentences))
    vectors = await scoring.embed(call, served, [inputs.source_sentence, *inputs.sentences], fields)
    vectors = vectors if fields.normalize else unit_length(vectors)
    return (vectors[1:] * vectors[0]).sum(1)


async def predict(call: Call, *, always_nested: bool = False) -> object:
    """The labels of a text, of a pair, or of each in a batch, best first."""
    fields = Predict.parse(call.body)
    served, task = await zero_shot.classifier(call, fields)
    given = fields.inputs
    is_batch = isinstance(given, list) and all(isinstance(each, list) for each in given)
    call.expect((len(given) if is_batch else 1) * task.rows_per_input, fields.instruction)
    inputs = [scoring.listed(each) for each in (given if is_batch else [given])]
    if not is_batch and len(inputs[0]) > 2:
        raise AmxError("[a, b] is one pair of texts: write a batch as [[a], [b], [c]]")
    count = min(fields.top_k or len(task.labels), len(task.labels))
    call.reserve_bytes(len(inputs) * (count * _OBJECT_BYTES + len(task.labels) * _SCORE_BYTES))
    logits, scores = await scoring.run_texts(call, served, task, inputs, fields)
    if function := "none" if fields.raw_scores else fields.function_to_apply:
        scores = logits if function == "none" else SCORE_FUNCTIONS[function](logits)

    def best(row: Floats) -> list[replies.Prediction]:
        indices = scoring.best_first(row)[:count]
        return [{"label": task.labels[index], "score": row.item(index)} for index in indices]

    ranked: list[object] = await call.compute(list, map(best, scores))
    return ranked if is_batch or always_nested else ranked[0]


async def rerank(call: Call) -> object:
    """The texts by relevance, from 0 to 1. With `documents`, this is Cohere's route."""
    if "documents" in call.body:
        return await cohere.rerank(call)
    fields = Rerank.parse(call.body)
    ranked = await scoring.rerank(call, call.model(fields.model, ["rerank"]), fields.texts, fields)
    has_text = fields.return_text or fields.return_documents
    return [
        {"index": index, "score": score} | ({"text": fields.texts[index]} if has_text else {})
        for index, score in ranked
    ]


async def tag(call: Call) -> object:
    """The entities in a text, or in each of a list."""
    fields = Tag.parse(call.body)
    served, texts = call.model(fields.model, ["tag"]), scoring.listed(fields.inputs)
    ignored = set(fields.ignore_labels)
    if "O" not in ignored:
        raise AmxError('ignore_labels must hold "O": what lies between entities is not given')
    call.expect(len(texts))
    task, options = served.as_task(TagTask), TagOptions()
    inputs = await call.encode([[text] for text in texts], partial(task.encode, options=options))
    by_text = await call.complete(served, task, inputs, options)
    call.reserve_bytes(sum(map(len, by_text)) * _OBJECT_BYTES)
    found = await call.compute(
        lambda: [
            [
                {
                    "entity_group": entity.label,
                    "score": entity.score,
                    "word": entity.text,
                    "start": entity.start,
                    "end": entity.end,
                }
                for entity in entities
                if entity.label not in ignored
            ]
            for entities in by_text
        ]
    )
    return found if isinstance(fields.inputs, list) else found[0]


async def answer(call: Call) -> object:
    """The span that answers the question in a context, or in each of a list."""
    fields = Ask.parse(call.body)
    inputs, served = Question.parse(fields.inputs), call.model(fields.model, ["answer"])
    pairs = [[inputs.question, context] for context in scoring.listed(inputs.context)]
    call.expect(len(pairs), inputs.question)
    task = served.as_task(AnswerTask)
    options = AnswerOptions(
        max_answer_tokens=fields.max_answer_len, allow_no_answer=fields.handle_impossible_answer
    )
    encoded = await call.encode(pairs, partial(task.encode, options=options))
    if cut := sum(each.truncated for each in encoded):
        call.note_truncated(served, cut)
        served.cut_log.note(cut, task.cut_at(options))
    found = [
        {"answer": each.text, "score": each.score, "start": each.start, "end": each.end}
        for each in await call.complete(served, task, encoded, options)
    ]
    return found if isinstance(inputs.context, list) else found[0]


async def own_task(call: Call) -> object:
    """The model's own task, as huggingface_hub posts every task to the bare URL."""
    if "query" in call.body:
        return await rerank(call)
    if isinstance(call.body.get("inputs"), dict):
        return await (answer if "question" in call.body["inputs"] else similarity)(call)
    if _flattened(call.body).keys() & {"labels", "candidate_labels"}:
        return await predict(call)
    name = scoring.ModelFields.parse({"model": call.body.get("model")}).model
    served = call.model(name, ["embed", "embed_sparse", "classify", "tag"])
    call.body["model"] = served.name
    if "embed_sparse" in served.tasks:
        return await embed_sparse(call)
    if "classify" in served.tasks:
        return await predict(call, always_nested=True)
    return await (tag if "tag" in served.tasks else embed)(call)


def _flattened(body: dict[str, Any]) -> dict[str, Any]:
    """huggingface_hub puts some tasks' options under `parameters`."""
    if not isinstance(body.get("parameters"), dict):
        return body
    return {**body, **body["parameters"], "parameters": None}


_PREDICTIONS = list[replies.Prediction] | list[list[replies.Prediction]]
_RANKS = list[replies.Rank] | replies.CohereRanks
_ENTITIES = list[replies.Entity] | list[list[replies.Entity]]
_SPARSE = list[list[replies.SparseValue]]
_ANSWERS = replies.Answer | list[replies.Answer]
_ANY_REPLY = replies.Vectors | _SPARSE | list[float] | _PREDICTIONS | _RANKS | _ENTITIES | _ANSWERS
_ANY_BODY = (Embed, Similarity, Predict, Rerank, cohere.CohereRerank, Tag, Ask)

ROUTES = [
    post("/embed", embed, replies.Vectors, Embed),
    post("/embed_sparse", embed_sparse, _SPARSE, EmbedApart),
    post("/embed_all", embed_all, list[replies.Vectors], EmbedApart),
    post("/similarity", similarity, list[float], Similarity),
    post("/predict", predict, _PREDICTIONS, Predict),
    post("/rerank", rerank, _RANKS, Rerank, cohere.CohereRerank),
    post("/tag", tag, _ENTITIES, Tag),
    post("/answer", answer, _ANSWERS, Ask),
    post("/invocations", own_task, _ANY_REPLY, *_ANY_BODY),  # SageMaker's.
    post("/", own_task, _ANY_REPLY, *_ANY_BODY),
]
