"""An embedder takes the text as a query, and the labels as the documents to search."""

from collections.abc import Iterable, Sequence

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import Floats, unit_length
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Rounds
from onnxruntime_ep_amx.tasks.zero_shot.method import Method
from onnxruntime_ep_amx.tasks.zero_shot.sentences import PLACEHOLDER, LabelSentences
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input, LastQuery
from onnxruntime_ep_amx.text.prompts import prompt_for
from onnxruntime_ep_amx.text.spellings import Spellings

_SCALE = 20  # What sentence-transformers' training multiplies cosines by, before their softmax.


class Similarity(Method):
    works_between_rounds = True
    multi_label_function = "identity"

    def __init__(
        self,
        encoder: Encoder,
        manifest: Manifest,
        spellings: Spellings,
        template: str | None,
        *,
        multi_label: bool,
    ) -> None:
        self._manifest, self._scale = manifest, np.float32(1 if multi_label else _SCALE)
        self._sentences = LabelSentences(spellings, PLACEHOLDER if template is None else template)
        documents = ([text] for text in self._sentences.texts)
        self._label_rows = encoder.encode(documents, *prompt_for("document", manifest))
        for name, row in zip(self._sentences.names, self._label_rows, strict=True):
            if row.truncated:
                raise AmxError(f"The label {name!r:.200} has over {manifest.max_tokens:,} tokens")
        self._label_vectors: Floats | None = None  # The first call computes them.

    def encode(
        self,
        encoder: Encoder,
        inputs: Iterable[Input],
        options: TaskOptions,
        query: LastQuery | None = None,
    ) -> list[Encoded]:
        prompt = prompt_for("query", self._manifest, options.instruction, options.prompt_name)
        return encoder.encode(inputs, *prompt)

    def logits(self, inputs: Sequence[Encoded]) -> Rounds[Floats]:
        if self._label_vectors is None:
            self._label_vectors = yield from self._vectors(self._label_rows)
        vectors = yield from self._vectors(inputs)
        # BLAS would round a text's cosines by the size of its batch.
        cosines = np.einsum("td,ld->tl", vectors, self._label_vectors)
        return self._sentences.best_of_each_label(self._scale * cosines)

    def _vectors(self, rows: Sequence[Encoded]) -> Rounds[Floats]:
        return unit_length(np.asarray((yield rows))[:, : self._manifest.dimensions])
