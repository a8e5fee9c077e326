"""A request's texts through a model: what the routes of several APIs have in common."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import NonNegativeInt

from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.serving.bodies import Fields, described_as
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.service import Call, Result
from onnxruntime_ep_amx.serving.sharing import Layout, Owner
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.tasks.base.task import OptionsT, Task
from onnxruntime_ep_amx.tasks.embed import EmbedTask
from onnxruntime_ep_amx.tasks.rerank import MaxSimTask, RerankOptions, RerankTask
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
    task: Task[OptionsT, Result],
    inputs: Sequence[Input],
    fields: TextFields,
    max_tokens: int | None = None,
    **own_options: Any,
) -> Result:
    """The results of one of `served`'s tasks."""
    instruction, prompt_name = fields.instruction, fields.prompt_name
    options: Any = task.OPTIONS(instruction=instruction, prompt_name=prompt_name, **own_options)
    limit = min(max_tokens or task.max_tokens, task.max_tokens)
    side: Side = task.manifest.truncation_side
    if fields.truncation_direction:
        side = "left" if fields.truncation_direction.lower() == "left" else "right"
    cutting, query = task, LastQuery()
    if (limit, side) != (task.max_tokens, task.manifest.truncation_side):
        cutting = await call.compute(task.cutting_at, limit, side)
    limit = min(limit, cutting.cut_at(options))
    own = Owner(fields.prompt_cache_key or fields.cache_salt)
    layout = Layout(task, instruction, prompt_name)

    def encode(some: Sequence[Input]) -> list[Encoded]:
        rows = cutting.encode(some, options, query)
        cut = [index for index, row in enumerate(rows) if row.truncated]
        if cut and not fields.truncate:
            raise TextError(f"It has more than {limit} tokens, and truncate is off", cut[0])
        return served.sharing.scored(layout, some, rows, own)

    rows = await call.encode(inputs, encode)
    results = await call.complete(served, task, rows, options)
    served.cut_log.note(sum(row.truncated for row in rows), limit)
    return results


async def embed(
    call: Call,
    served: ServedModel,
    texts: list[Any],
    fields: EmbeddingFields,
    max_tokens: int | None = None,
) -> Floats:
    call.expect(len(texts), fields.instruction)
    task, inputs = served.as_task(EmbedTask), [[text] for text in texts]
    own = {"dimensions": fields.dimensions, "normalize": fields.normalize}
    vectors = await run_texts(call, served, task, inputs, fields, max_tokens, **own)
    return np.ascontiguousarray(vectors)


def as_base64(vectors: Floats) -> list[str]:
    return [b64encode(vector.tobytes()).decode() for vector in vectors.astype("<f4")]


async def rerank(
    call: Call, served: ServedModel, documents: list[Any], fields: RerankFields
) -> list[tuple[int, float]]:
    """The best documents' indices and scores, best first.

    Clients compare scores with thresholds from 0 to 1, even where a checkpoint asks for logits.
    """
    query = fields.query
    task: Task[RerankOptions, Floats] = served.as_task(RerankTask)
    call.expect(len(documents), task.encoder.repeats_query and query, fields.instruction)
    pairs = [[query, each] for each in documents]
    is_raw = fields.raw_scores
    scores = logits = await run_texts(call, served, task, pairs, fields, raw=True, mean=not is_raw)
    if not is_raw:
        is_cosine = isinstance(task, MaxSimTask)
        scores = logits.clip(0, 1) if is_cosine else SCORE_FUNCTIONS["sigmoid"](logits)
    # By the logits, as the sigmoids of large ones are all 1.
    best = best_first(logits)[: fields.top_n or fields.top_k or None]
    return [(index, scores.item(index)) for index in best]


def best_first(scores: Floats) -> list[int]:
    return list(np.argsort(-scores, kind="stable").tolist())
