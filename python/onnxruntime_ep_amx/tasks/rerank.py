"""A score for each document, of how well it answers a query."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.on_demand import declared_task, exported_folder
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.stored.folder import StrPath
from onnxruntime_ep_amx.stored.manifest import Manifest, Side
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, truncation_column
from onnxruntime_ep_amx.tasks.base.labelling import LabellingTask
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TextOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage, in_rounds
from onnxruntime_ep_amx.tasks.base.task import AnyTask, Task
from onnxruntime_ep_amx.tasks.embed_tokens import MultiVectorOptions, MultiVectorTask
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text, TextError

_QUERIES, _DOCUMENTS = MultiVectorOptions(role="query"), MultiVectorOptions(role="document")
_SCORE = Column("score", Kind.SCORE, lambda done: done.results)
_NO_TOKENS = -1e9  # sentence-transformers' score for a document of which no token counts.


@dataclass(frozen=True, kw_only=True)
class RerankOptions(TextOptions):
    raw: Annotated[bool, Flag("Give logits, not scores from 0 to 1.")] = False
    mean: bool = False  # Divides MaxSim by the query's length, even if the checkpoint does not.


class RerankTask(LabellingTask[RerankOptions, Floats]):
    NAME, OTHER_EXPORTS = "rerank", ("classify",)
    OPTIONS = RerankOptions
    QUERY, COLUMN = "query", "document"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        if (count := len(self.labels)) > 2:
            raise AmxError(f"A reranker has one or two labels, and {model.folder} has {count}")

    @classmethod
    def locate(cls, model: StrPath, settings: Settings, revision: str | None = None) -> Path:
        is_late = declared_task(model, revision) == MultiVectorTask.NAME
        return exported_folder(model, MultiVectorTask.NAME if is_late else cls.NAME, revision)

    @classmethod
    def variant(cls, manifest: Manifest) -> type[AnyTask]:
        return MaxSimTask if manifest.task == MultiVectorTask.NAME else cls

    def rounds(
        self, inputs: Sequence[Encoded], options: RerankOptions, usage: Usage
    ) -> Rounds[Floats]:
        logits = np.asarray((yield inputs))
        logits = logits if len(self.labels) == 1 else np.diff(logits)
        function = "identity" if options.raw else self.manifest.relevance_function
        return SCORE_FUNCTIONS[function](logits)[:, 0]

    def columns(self, options: RerankOptions) -> list[Column]:
        return [_SCORE, *truncation_column(options)]


class MaxSimTask(Task[RerankOptions, Floats]):
    """Late interaction: each token of the query adds its product with the document's nearest."""

    NAME, OTHER_EXPORTS = "rerank", (MultiVectorTask.NAME,)
    OPTIONS, OUTPUT, DIGESTS_OUTPUTS = RerankOptions, MultiVectorTask.OUTPUT, True
    QUERY, COLUMN = "query", "document"

    def __init__(self, model: Model, settings: Settings) -> None:
        self._embedder = MultiVectorTask(model, settings)
        super().__init__(model, settings, replace(self._embedder.manifest, task=self.NAME))

    def encode(
        self, inputs: Iterable[Input], options: RerankOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        """The documents' rows. Each holds its query as a text."""
        if options.instruction is not None or options.prompt_name is not None:
            raise AmxError("A multi-vector reranker takes no instruction, nor a prompt's name")
        pairs, queries = list(inputs), dict[str, Encoded]()
        documents = self._embedder.encode((pair[1:] for pair in pairs), _DOCUMENTS)
        for index, (text, _) in enumerate(pairs):
            try:
                if not isinstance(text, str):
                    raise AmxError(f"A query must be a string, not {type(text).__name__}")
                own = queries[text] = queries.get(text) or self._encode_query(text)
            except AmxError as error:
                raise TextError(str(error), index) from error
            row = documents[index]
            documents[index] = row._replace(
                text=text,
                truncated=row.truncated or own.truncated,
                spells_special=row.spells_special or own.spells_special,
            )
        return documents

    def cutting_at(self, max_tokens: int, side: Side) -> Self:
        other = super().cutting_at(max_tokens, side)
        other._embedder = self._embedder.cutting_at(max_tokens, side)
        return other

    def rounds(
        self, inputs: Sequence[Encoded], options: RerankOptions, usage: Usage
    ) -> Rounds[Floats]:
        embedder, scores = self._embedder, list[float]()
        is_mean = options.mean or embedder.stored.mean_similarity
        for documents in in_rounds(inputs, row_of=lambda row: row):
            texts = dict.fromkeys(row.text for row in documents)
            rows = [self._encode_query(text)._replace(truncated=False) for text in texts]
            outputs = yield [*rows, *documents]
            queries = {
                text: embedder.vectors(row, output, _QUERIES)
                for text, row, output in zip(texts, rows, outputs, strict=False)
            }
            for row, output in zip(documents, outputs[len(rows) :], strict=True):
                document = embedder.vectors(row, output, _DOCUMENTS)
                scores.append(_max_sim(queries[row.text], document, is_mean))
        return np.array(scores, np.float32)

    def columns(self, options: RerankOptions) -> list[Column]:
        return [_SCORE, *truncation_column(options)]

    def _encode_query(self, text: str) -> Encoded:
        return self._embedder.encode([[text]], _QUERIES)[0]


def _max_sim(query: Floats, document: Floats, is_mean: bool) -> float:
    total = float((query @ document.T).max(axis=1).sum()) if len(document) else _NO_TOKENS
    return total / max(len(query), 1) if is_mean else total


class Reranker(Pipeline[RerankTask | MaxSimTask]):
    """Scores how well documents answer a query."""

    TASK = RerankTask

    def score(
        self,
        query: Text,
        documents: Iterable[Text],
        instruction: str | None = None,
        *,
        raw: bool = False,
    ) -> Floats:
        """Each document's relevance, as the checkpoint scores it. With `raw`, its logit.

        A multi-vector model gives MaxSim, which is at most the number of the query's tokens.
        """
        pairs = ([query, text] for text in listed(documents))
        options = RerankOptions(instruction=instruction, raw=raw)
        scores: Floats = self._compute(pairs, options).results
        return scores
