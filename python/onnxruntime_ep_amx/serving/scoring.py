"""A request's texts through a model: what the routes of several APIs have in common."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.serving.bodies import Fields
from onnxruntime_ep_amx.serving.models import ServedModel
from onnxruntime_ep_amx.serving.service import Call
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, TextError


class TextFields(Fields):
    model: str | None = None
    instruction: str | None = None
    prompt_name: str | None = None
    truncate: bool = True
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class EmbeddingFields(TextFields):
    dimensions: int | None = None
    normalize: bool = True


def listed(texts: Any) -> list[Any]:
    """A lone string is one text, and a lone conversation too."""
    return texts if isinstance(texts, list) and not is_conversation(texts) else [texts]


async def run_texts(
    call: Call, served: ServedModel, model: Model, inputs: Sequence[Input], fields: TextFields
) -> Floats:
    """Each input's logits, or its embedding at whatever length. `model` is a view of `served`."""
    side: Side = "left" if fields.truncation_direction in ("left", "Left") else "right"

    def encode(some: Sequence[Input]) -> list[Encoded]:
        rows = model.encode(some, fields.instruction, fields.prompt_name)
        cut = [index for index, row in enumerate(rows) if row.truncated]
        if cut and not fields.truncate:
            limit = model.max_tokens
            raise TextError(f"It has more than {limit} tokens, and truncate is false", cut[0])
        if cut and fields.truncation_direction and side != model.manifest.truncation_side:
            encoder = model.encoder.varied(truncation_side=side)
            return encoder.encode(some, fields.instruction, fields.prompt_name)
        return rows

    return np.stack(await call.run(served, model, await call.encode(inputs, encode)))


async def embed(
    call: Call, served: ServedModel, texts: list[Any], fields: EmbeddingFields
) -> Floats:
    call.expect(len(texts), fields.instruction)
    for text in texts:
        if isinstance(text[0] if text and isinstance(text, list) else text, int):
            raise AmxError(
                "Send texts, not token ids, which belong to another model's tokenizer. In "
                "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )

    def vectors(outputs: Floats) -> Floats:
        return served.model.scores(outputs, fields.dimensions, normalize=fields.normalize)

    if fields.dimensions is not None or not fields.normalize:
        vectors(served.model.run([]))  # Refuses bad options before any work is done.
    outputs = await run_texts(call, served, served.model, [[text] for text in texts], fields)
    return np.ascontiguousarray(vectors(outputs))


async def rerank(
    call: Call, query: Any, documents: list[Any], fields: TextFields, *, raw: bool = False
) -> list[tuple[int, float]]:
    """Each document's index and score, best first."""
    served = call.model(fields.model, ["rerank"])
    call.expect(len(documents), query, fields.instruction)
    pairs = [[query, each] for each in documents]
    logits = await run_texts(call, served, served.model, pairs, fields)
    return best_first(served.as_task("rerank").scores(logits, raw=raw)[:, 0])


def best_first(scores: Floats) -> list[tuple[int, float]]:
    return sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])
