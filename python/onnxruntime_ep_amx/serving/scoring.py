"""A request's texts through a model: what the routes of several APIs have in common."""

from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import NonNegativeInt

from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.serving.bodies import Fields, described_as
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.serving.sharing import Layout, Owner
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, TextError

JsonText = str | list[dict[str, Any]]  # A string or a conversation.
OneText = Annotated[Any, described_as(JsonText)]
Strings = Annotated[Any, described_as(str | list[str])]
TextsOrIds = Annotated[Any, described_as(JsonText | list[int] | list[JsonText | list[int]])]


class ModelFields(Fields):
    model: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None  # vLLM's name for it.


class TextFields(ModelFields):
    instruction: str | None = None
    prompt_name: str | None = None
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class EmbeddingFields(TextFields):
    dimensions: int | None = None
    normalize: bool = True


class RerankFields(TextFields):
    query: OneText
    raw_scores: bool = False
    top_n: NonNegativeInt = 0  # 0 is all.
    top_k: NonNegativeInt = 0  # Voyage's name for it.
    return_documents: bool = False


def listed(texts: Any) -> list[Any]:
    """A lone string is one text, and a lone conversation too."""
    return texts if isinstance(texts, list) and not is_conversation(texts) else [texts]


async def run_texts(
    call: Call,
    served: ServedModel,
    model: Model,
    inputs: Sequence[Input],
    fields: TextFields,
    max_tokens: int | None = None,
) -> Floats:
    """Each input's logits, or its embedding at whatever length. `model` is a view of `served`."""
    limit = min(max_tokens or model.max_tokens, model.max_tokens)
    side: Side = model.manifest.truncation_side
    if fields.truncation_direction:
        side = "left" if fields.truncation_direction.lower() == "left" else "right"
    encoder, query = model.encoder, LastQuery()
    if (limit, side) != (model.max_tokens, model.manifest.truncation_side):
        encoder = await call.compute(
            partial(encoder.varied, max_tokens=limit, truncation_side=side)
        )
    own = Owner(fields.prompt_cache_key or fields.cache_salt)
    layout = Layout(model, fields.instruction, fields.prompt_name)

    def encode(some: Sequence[Input]) -> list[Encoded]:
        rows = encoder.encode(some, fields.instruction, fields.prompt_name, query)
        cut = [index for index, row in enumerate(rows) if row.truncated]
        if cut and not fields.truncate:
            raise TextError(f"It has more than {limit} tokens, and truncate is off", cut[0])
        return served.sharing.scored(layout, some, rows, own)

    rows = await call.encode(inputs, encode)
    outputs = await call.run(served, model, rows)
    served.cut_log.note(sum(row.truncated for row in rows), limit)
    return np.stack(outputs)


async def embed(
    call: Call,
    served: ServedModel,
    texts: list[Any],
    fields: EmbeddingFields,
    max_tokens: int | None = None,
) -> Floats:
    call.expect(len(texts), fields.instruction)

    def vectors(outputs: Floats) -> Floats:
        return served.model.scores(outputs, fields.dimensions, normalize=fields.normalize)

    if fields.dimensions is not None or not fields.normalize:
        vectors(served.model.run([]))  # Refuses bad options before any work is done.
    inputs = [[text] for text in texts]
    outputs = await run_texts(call, served, served.model, inputs, fields, max_tokens)
    return np.ascontiguousarray(vectors(outputs))


def as_base64(vectors: Floats) -> list[str]:
    return [b64encode(vector.tobytes()).decode() for vector in vectors.astype("<f4")]


async def rerank(
    call: Call, served: ServedModel, documents: list[Any], fields: RerankFields
) -> list[tuple[int, float]]:
    """The best documents' indices and scores, best first.

    Clients compare scores with thresholds from 0 to 1, even where a checkpoint asks for logits.
    """
    query, model = fields.query, served.model
    call.expect(len(documents), model.encoder.repeats_query and query, fields.instruction)
    outputs = await run_texts(call, served, model, [[query, each] for each in documents], fields)
    logits = served.as_task("rerank").scores(outputs, raw=True)[:, 0]
    scores = logits if fields.raw_scores else SCORE_FUNCTIONS["sigmoid"](logits)
    # By the logits, as the sigmoids of large ones are all 1.
    best = best_first(logits)[: fields.top_n or fields.top_k or None]
    return [(index, scores.item(index)) for index in best]


def best_first(scores: Floats) -> list[int]:
    return list(np.argsort(-scores, kind="stable").tolist())
