"""A vector for each token of a text, for late interaction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model, Output
from onnxruntime_ep_amx.running.scopes import TOKEN_MASK
from onnxruntime_ep_amx.running.scores import Floats, unit_length
from onnxruntime_ep_amx.stored.retrieval import MultiVectorSettings, Role
from onnxruntime_ep_amx.stored.validation import parse
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, truncation_column
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.roles import RoleOptions, RoleTask
from onnxruntime_ep_amx.tasks.base.rounds import NUMBER_BYTES, Rounds, Usage, in_rounds
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text


@dataclass(frozen=True, kw_only=True)
class MultiVectorOptions(RoleOptions):
    dimensions: Annotated[int | None, Flag("Keep the first N.", "N")] = None


class MultiVectorTask(RoleTask[MultiVectorOptions, list[Floats]]):
    NAME, OPTIONS, USUAL_ROLE = "embed_tokens", MultiVectorOptions, "document"
    OUTPUT = Output(("token_embeddings",), per_token=True, at_padding=True)

    def __init__(self, model: Model, settings: Settings) -> None:
        what = f"The manifest of {model.folder}"
        self.stored = parse(MultiVectorSettings, model.manifest.settings, what)
        super().__init__(model, settings, self.stored.lengths)

    def encode(
        self, inputs: Iterable[Input], options: MultiVectorOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        if options.dimensions is not None and not 1 <= options.dimensions <= self.width:
            raise AmxError(f"dimensions must be from 1 to {self.width}, not {options.dimensions}")
        if options.instruction is not None:
            raise AmxError("A multi-vector model takes no instruction: its prompts are markers")
        rows = super().encode(inputs, options)
        return [*map(self._expanded, rows)] if self.role(options) == "query" else rows

    def rounds(
        self, inputs: Sequence[Encoded], options: MultiVectorOptions, usage: Usage
    ) -> Rounds[list[Floats]]:
        results: list[Floats] = []
        for rows in in_rounds(inputs, row_of=lambda row: row):
            for row, output in zip(rows, (yield rows), strict=True):
                results.append(vectors := self.vectors(row, output, options))
                usage.result_bytes += vectors.size * NUMBER_BYTES
        return results

    def vectors(self, row: Encoded, output: Floats, options: MultiVectorOptions) -> Floats:
        """Those of the row's tokens that count in a score."""
        stored, role = self.stored, self.role(options)
        ids, counts = np.array(row.ids, np.int64) & TOKEN_MASK, np.ones(len(row.ids), bool)
        if role in stored.skipping_roles:
            counts &= ~np.isin(ids, stored.skipped_ids)
        if role != "query" and stored.kept_ids:
            counts &= np.isin(ids, stored.kept_ids)
        dimensions = options.dimensions or self.manifest.dimensions
        return unit_length(output[counts, :dimensions]) if dimensions else output[counts]

    def columns(self, options: MultiVectorOptions) -> list[Column]:
        embeddings = Column("embeddings", Kind.VECTORS, lambda done: done.results)
        return [embeddings, *truncation_column(options)]

    def _expanded(self, query: Encoded) -> Encoded:
        stored = self.stored
        added = [stored.expansion_id] * (stored.expanded_length - len(query.ids))
        unattended = 0 if stored.attends_expansion else len(added)
        return query._replace(ids=query.ids + added, unattended=unattended)


class MultiVectorEmbedder(Pipeline[MultiVectorTask]):
    """Turns each text into float32 [tokens, width], as ColBERT does. `Reranker` scores them."""

    TASK = MultiVectorTask

    def encode_query(
        self,
        texts: Iterable[Text],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> list[Floats]:
        """
        Args:
            dimensions: Keeps the first ones, at unit length.
            prompt_name: One of the checkpoint's prompts, in place of its one for queries.
        """
        return self._encode(texts, "query", dimensions, prompt_name)

    def encode_document(
        self,
        texts: Iterable[Text],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
    ) -> list[Floats]:
        """As `encode_query`. Most checkpoints leave a document's punctuation out."""
        return self._encode(texts, "document", dimensions, prompt_name)

    def _encode(
        self, texts: Iterable[Text], role: Role, dimensions: int | None, prompt_name: str | None
    ) -> list[Floats]:
        options = MultiVectorOptions(role=role, dimensions=dimensions, prompt_name=prompt_name)
        vectors: list[Floats] = self._compute(([text] for text in listed(texts)), options).results
        return vectors
