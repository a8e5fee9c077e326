"""A vector for each text, or for each chunk of a text of any length."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model, Output, Outputs
from onnxruntime_ep_amx.running.scores import Floats, unit_length
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values, truncation_column
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings, TextOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.rounds import Computation, Rounds, Usage, in_rounds
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.chunks import Chunker
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text
from onnxruntime_ep_amx.text.prompts import prompt_for
from onnxruntime_ep_amx.text.windows import whole_texts

_CHUNK_TOKENS = 512  # By default, even where a model takes more: one vector blurs a longer text.


class Chunk(NamedTuple):
    """The vector of `text[start:end]`."""

    start: int
    end: int
    vector: Floats


Chunks = list[list[Chunk]]  # For each text.


@dataclass(frozen=True, kw_only=True)
class EmbedOptions(TextOptions):
    prompt_name: Annotated[
        str | None, Flag("One of the checkpoint's prompts, such as query.", "NAME")
    ] = None
    dimensions: Annotated[int | None, Flag("Keep the first N.", "N")] = None
    normalize: Annotated[bool, Flag("Scale each vector to unit length.")] = True
    chunks: Annotated[
        bool, Flag("Cover each text with chunks of --max-tokens, and write a row for each.")
    ] = False
    overlap: Annotated[int, Flag("The most tokens that two chunks share.", "N", min=0)] = 0
    chunk_tokens: int | None = None  # Fewer than the model was opened with.


class EmbedTask(Task[EmbedOptions, Any]):
    """Its results are `Floats`, or with the option `chunks`, `Chunks`."""

    NAME, OPTIONS = "embed", EmbedOptions
    OUTPUT = Output(("sentence_embedding", "last_hidden_state"))

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._chunk_tokens = settings.max_tokens or min(self.max_tokens, _CHUNK_TOKENS)

    def encode(
        self, inputs: Iterable[Input], options: EmbedOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        if options.dimensions is not None and not 1 <= options.dimensions <= self.width:
            raise AmxError(f"dimensions must be from 1 to {self.width}, not {options.dimensions}")
        if not options.normalize and self.manifest.embedding_output is None:
            raise AmxError("This folder gives only normalized vectors: export the model again")
        if options.chunks:
            self._chunker(options)  # Refuses bad options, whatever the texts.
            return whole_texts(inputs, self.model.tokenizer)
        if options.overlap:
            raise AmxError("--overlap goes with --chunks")
        return super().encode(inputs, options, query)

    def is_windowed(self, options: EmbedOptions) -> bool:
        return options.chunks

    def rounds(self, inputs: Sequence[Encoded], options: EmbedOptions, usage: Usage) -> Rounds[Any]:
        if not options.chunks:
            return self._vectors((yield inputs), options)
        found: Chunks = [[] for _ in inputs]
        chunker = self._chunker(options)
        passages = (
            (chunks, passage)
            for chunks, input in zip(found, inputs, strict=True)
            for passage in chunker.split(input.text)
        )
        for some in in_rounds(passages, row_of=lambda pair: pair[1].row):
            vectors = self._vectors((yield [passage.row for _, passage in some]), options)
            usage.result_bytes += vectors.nbytes
            for (chunks, passage), vector in zip(some, vectors, strict=True):
                chunks.append(Chunk(passage.start, passage.end, vector))
        return found

    def columns(self, options: EmbedOptions) -> list[Column]:
        width = self._dimensions(options)
        if options.chunks:
            return _chunk_columns(width)
        embedding = Column("embedding", Kind.VECTOR, lambda done: done.results, width=width)
        return [embedding, *truncation_column(options)]

    def _dimensions(self, options: EmbedOptions) -> int:
        return options.dimensions or self.manifest.dimensions or self.width

    def _vectors(self, outputs: Outputs, options: EmbedOptions) -> Floats:
        vectors = np.asarray(outputs)[:, : self._dimensions(options)]
        return unit_length(vectors) if options.normalize else vectors

    def _chunker(self, options: EmbedOptions) -> Chunker:
        tokens = self._chunk_tokens if options.chunk_tokens is None else options.chunk_tokens
        if not 1 <= tokens <= self.max_tokens:
            raise AmxError(f"max_tokens must be from 1 to {self.max_tokens}, not {tokens}")
        prompt = prompt_for("document", self.manifest, options.instruction, options.prompt_name)
        return Chunker(self.encoder, prompt, tokens, options.overlap)


def _chunk_columns(width: int) -> list[Column]:
    def each(value: Callable[[int, str, Chunk], Any]) -> Callable[[Computation[Chunks]], Values]:
        return lambda done: [
            value(index, done.inputs[index].text, chunk)
            for index, chunks in enumerate(done.results)
            for chunk in chunks
        ]

    def vectors(done: Computation[Chunks]) -> Values:
        rows = [chunk.vector for chunks in done.results for chunk in chunks]
        return np.array(rows, np.float32).reshape(-1, width)

    return [
        Column("row", Kind.ROW, each(lambda index, text, chunk: index)),
        Column("chunk", Kind.TEXT, each(lambda index, text, chunk: text[chunk.start : chunk.end])),
        Column("start", Kind.OFFSET, each(lambda index, text, chunk: chunk.start)),
        Column("end", Kind.OFFSET, each(lambda index, text, chunk: chunk.end)),
        Column("embedding", Kind.VECTOR, vectors, width=width),
    ]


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

    def encode_chunks(
        self,
        texts: Iterable[str],
        max_tokens: int | None = None,
        overlap: int = 0,
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        normalize: bool = True,
    ) -> list[list[Chunk]]:
        """Covers each text with chunks, which are embedded as by `encode_document`.

        Args:
            max_tokens: Of a chunk, with its prompt and special tokens. Left out, those that the
                class was given, or else the model's, up to 512.
            overlap: The most tokens that a chunk shares with the one before it.
        """
        options = EmbedOptions(
            instruction=instruction,
            dimensions=dimensions,
            prompt_name=prompt_name,
            normalize=normalize,
            chunks=True,
            overlap=overlap,
            chunk_tokens=max_tokens,
        )
        found: Chunks = self._compute(([text] for text in listed(texts)), options).results
        return found
