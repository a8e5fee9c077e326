"""A sparse vector for each text: a weight for some of a vocabulary's tokens, or of many latents."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model, Output
from onnxruntime_ep_amx.running.scopes import TOKEN_MASK
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.folder import TOKEN_WEIGHTS_FILE
from onnxruntime_ep_amx.stored.retrieval import Role, SparseSettings
from onnxruntime_ep_amx.stored.validation import parse
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, truncation_column
from onnxruntime_ep_amx.tasks.base.options import Flag, Settings
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline, listed
from onnxruntime_ep_amx.tasks.base.roles import RoleOptions, RoleTask
from onnxruntime_ep_amx.tasks.base.rounds import NUMBER_BYTES, Rounds, Usage
from onnxruntime_ep_amx.text.encoding import Encoded, Input, LastQuery, Text

_ROUND_NUMBERS = 2**22  # A round's outputs are dense: 137 texts with BERT's vocabulary.


class SparseVector(NamedTuple):
    indices: NDArray[np.int32]  # In rising order.
    values: Floats


@dataclass(frozen=True, kw_only=True)
class SparseOptions(RoleOptions):
    max_active_dims: Annotated[
        int | None, Flag("Keep the N largest values of a sparse vector.", "N", min=1)
    ] = None


class SparseTask(RoleTask[SparseOptions, list[SparseVector]]):
    NAME, OPTIONS, USUAL_ROLE = "embed_sparse", SparseOptions, "text"
    OUTPUT = Output(("sentence_embedding",))

    def __init__(self, model: Model, settings: Settings) -> None:
        what = f"The manifest of {model.folder}"
        self._stored = parse(SparseSettings, model.manifest.settings, what)
        super().__init__(model, settings, self._stored.lengths)
        if self._stored.looked_up:
            self._token_weights: Floats = np.load(model.folder / TOKEN_WEIGHTS_FILE)

    def encode(
        self, inputs: Iterable[Input], options: SparseOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        if options.max_active_dims is not None and options.max_active_dims < 1:
            raise AmxError(f"max_active_dims must be at least 1, not {options.max_active_dims}")
        rows = super().encode(inputs, options)
        if self.role(options) not in self._stored.looked_up:
            return rows
        frame = self.model.tokenizer.frames[1]
        unframed = slice(len(frame.opening), -len(frame.closing) or None)
        return [row._replace(ids=row.ids[unframed]) for row in rows]

    def rounds(
        self, inputs: Sequence[Encoded], options: SparseOptions, usage: Usage
    ) -> Rounds[list[SparseVector]]:
        most = options.max_active_dims or self._stored.max_active_dims
        is_looked_up = self.role(options) in self._stored.looked_up
        results: list[SparseVector] = []
        step = max(_ROUND_NUMBERS // self.width, 1)
        for first in range(0, len(inputs), step):
            rows = inputs[first : first + step]
            for dense in map(self._looked_up, rows) if is_looked_up else (yield rows):
                results.append(vector := _sparse(dense, most))
                usage.result_bytes += 2 * len(vector.values) * NUMBER_BYTES
        return results

    def columns(self, options: SparseOptions) -> list[Column]:
        return [
            Column("indices", Kind.INTEGERS, lambda done: [it.indices for it in done.results]),
            Column("values", Kind.SCORES, lambda done: [it.values for it in done.results]),
            *truncation_column(options),
        ]

    def _looked_up(self, row: Encoded) -> Floats:
        ids, dense = np.array(row.ids, np.int64) & TOKEN_MASK, np.zeros_like(self._token_weights)
        dense[ids] = self._token_weights[ids]
        return dense


class SparseEmbedder(Pipeline[SparseTask]):
    """Turns texts into sparse vectors, as SPLADE does. Their dot product is the score."""

    TASK = SparseTask

    def encode(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        *,
        prompt_name: str | None = None,
        max_active_dims: int | None = None,
    ) -> list[SparseVector]:
        """
        Args:
            instruction: A prompt of your own.
            prompt_name: One of the checkpoint's prompts, in place of its default one.
            max_active_dims: Keeps so many of the largest values. Left out, as the checkpoint says.
        """
        return self._encode(texts, "text", instruction, prompt_name, max_active_dims)

    def encode_query(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        *,
        prompt_name: str | None = None,
        max_active_dims: int | None = None,
    ) -> list[SparseVector]:
        """As `encode`, with the checkpoint's prompt, length and route for queries."""
        return self._encode(texts, "query", instruction, prompt_name, max_active_dims)

    def encode_document(
        self,
        texts: Iterable[Text],
        instruction: str | None = None,
        *,
        prompt_name: str | None = None,
        max_active_dims: int | None = None,
    ) -> list[SparseVector]:
        """As `encode`, with the checkpoint's prompt, length and route for documents."""
        return self._encode(texts, "document", instruction, prompt_name, max_active_dims)

    def _encode(
        self,
        texts: Iterable[Text],
        role: Role,
        instruction: str | None,
        prompt_name: str | None,
        most: int | None,
    ) -> list[SparseVector]:
        options = SparseOptions(
            role=role, instruction=instruction, prompt_name=prompt_name, max_active_dims=most
        )
        found: list[SparseVector] = self._compute(([it] for it in listed(texts)), options).results
        return found


def _sparse(dense: Floats, most: int | None) -> SparseVector:
    indices = np.flatnonzero(dense != 0)  # Several times faster on booleans.
    if most and len(indices) > most:
        indices = np.sort(indices[np.argpartition(-np.abs(dense[indices]), most)[:most]])
    return SparseVector(indices.astype(np.int32), dense[indices])
