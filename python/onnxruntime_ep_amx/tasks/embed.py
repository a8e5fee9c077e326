"""A vector for each text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Output
from onnxruntime_ep_amx.running.scores import Floats, unit_length
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, truncation_column
from onnxruntime_ep_amx.tasks.base.options import Flag, TextOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text
from onnxruntime_ep_amx.text.prompts import prompt_for


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(TextOptions):
    prompt_name: Annotated[
        str | None, Flag("One of the checkpoint's prompts, such as query.", "NAME")
    ] = None
    dimensions: Annotated[int | None, Flag("Keep the first N.", "N")] = None
    normalize: Annotated[bool, Flag("Scale each vector to unit length.")] = True


class EmbedTask(Task[EmbedOptions, Floats]):
    NAME, OPTIONS = "embed", EmbedOptions
    OUTPUT = Output(("sentence_embedding", "last_hidden_state"))

    def encode(
        self, inputs: Iterable[Input], options: EmbedOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        if options.dimensions is not None and not 1 <= options.dimensions <= self.width:
            raise AmxError(f"dimensions must be from 1 to {self.width}, not {options.dimensions}")
        if not options.normalize and self.manifest.embedding_output is None:
            raise AmxError("This folder gives only normalized vectors: export the model again")
        return super().encode(inputs, options, query)

    def rounds(
        self, inputs: Sequence[Encoded], options: EmbedOptions, usage: Usage
    ) -> Rounds[Floats]:
        vectors = np.asarray((yield inputs))[:, : self._dimensions(options)]
        return unit_length(vectors) if options.normalize else vectors

    def columns(self, options: EmbedOptions) -> list[Column]:
        width = self._dimensions(options)
        embedding = Column("embedding", Kind.VECTOR, lambda done: done.results, width=width)
        return [embedding, *truncation_column(options)]

    def _dimensions(self, options: EmbedOptions) -> int:
        return options.dimensions or self.manifest.dimensions or self.width


class Embedder(Pipeline[EmbedTask]):
    """Turns texts into vectors."""

    TASK = EmbedTask

    def encode(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> Floats:
        """
        Args:
            instruction: What a query is to retrieve. Documents take none.
            dimensions: Keeps the first ones.
            prompt_name: One of the checkpoint's prompts, in place of its default one.
            normalize: False gives the vectors at the length that the checkpoint gives them.
        """
        options = EmbedOptions(
            instruction=instruction,
            dimensions=dimensions,
            prompt_name=prompt_name,
            normalize=normalize,
        )
        vectors: Floats = self._compute(([text] for text in listed(texts)), options).results
        return vectors

    def encode_query(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> Floats:
        """As `encode`, with the checkpoint's prompt for queries unless you give another."""
        instruction, name = prompt_for("query", self._task.manifest, instruction, prompt_name)
        return self.encode(texts, instruction, dimensions, prompt_name=name, normalize=normalize)

    def encode_document(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        dimensions: int | None = None,
        *,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> Floats:
        """As `encode`, with the checkpoint's prompt for documents unless you give another."""
        instruction, name = prompt_for("document", self._task.manifest, instruction, prompt_name)
        return self.encode(texts, instruction, dimensions, prompt_name=name, normalize=normalize)
