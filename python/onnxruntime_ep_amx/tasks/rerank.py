"""A score for each document, of how well it answers a query."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, truncation_column
from onnxruntime_ep_amx.tasks.base.labelling import LabellingTask
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TextOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.text.encoding import Encoded, Text


@dataclass(frozen=True, kw_only=True)
class RerankOptions(TextOptions):
    raw: Annotated[bool, Flag("Give logits, not scores from 0 to 1.")] = False


class RerankTask(LabellingTask[RerankOptions, Floats]):
    NAME, OTHER_EXPORTS = "rerank", ("classify",)
    OPTIONS = RerankOptions
    QUERY, COLUMN = "query", "document"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        if (count := len(self.labels)) > 2:
            raise AmxError(f"A reranker has one or two labels, and {model.folder} has {count}")

    def rounds(
        self, inputs: Sequence[Encoded], options: RerankOptions, usage: Usage
    ) -> Rounds[Floats]:
        logits = np.asarray((yield inputs))
        logits = logits if len(self.labels) == 1 else np.diff(logits)
        function = "identity" if options.raw else self.manifest.relevance_function
        return SCORE_FUNCTIONS[function](logits)[:, 0]

    def columns(self, options: RerankOptions) -> list[Column]:
        return [Column("score", Kind.SCORE, lambda done: done.results), *truncation_column(options)]


class Reranker(Pipeline[RerankTask]):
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
        """Each document's relevance, as the checkpoint scores it. With `raw`, its logit."""
        pairs = ([query, text] for text in listed(documents))
        options = RerankOptions(instruction=instruction, raw=raw)
        scores: Floats = self._compute(pairs, options).results
        return scores
