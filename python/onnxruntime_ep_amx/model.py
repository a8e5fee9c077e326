"""An exported folder, opened: texts to ids, ids to outputs, outputs to scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.batching import batches, pad
from onnxruntime_ep_amx.folder import (
    MODEL_FILE,
    TOKENIZER_FILE,
    StrPath,
    read_config,
    read_manifest,
)
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.prompts import Encoded, Prompt
from onnxruntime_ep_amx.runtime import selected_isa
from onnxruntime_ep_amx.sessions import open_session

Floats = NDArray[np.float32]

_COLUMN_NAMES = {"classify": ["label", "score"], "rerank": ["score"], "embed": ["embedding"]}


class Model:
    """What the task classes, file jobs and `verify` share. Many threads may use one."""

    def __init__(
        self, folder: StrPath, task: str, threads: int | None = None, max_tokens: int | None = None
    ) -> None:
        self.task = task
        self.config = read_config(folder)
        self.manifest = read_manifest(folder)
        self.labels = _labels(self.config)
        self._check_task(folder)
        self.max_tokens = self.manifest.max_tokens if max_tokens is None else max_tokens
        longest = self.config.get("max_position_embeddings", self.max_tokens)
        if max_tokens is not None and max_tokens > longest:
            raise AmxError(f"max_tokens is {max_tokens}, and the model's limit is {longest}")
        self.prompt = Prompt(
            Path(folder, TOKENIZER_FILE),
            self.manifest.template,
            task=self.manifest.task,
            max_tokens=min(self.max_tokens, longest),
        )
        self._session = open_session(Path(folder, MODEL_FILE), threads)
        self.back_end = selected_isa() if self.manifest.fused else "stock ONNX Runtime"
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._output = self._find_output(folder)

    def run(self, inputs: Sequence[Encoded]) -> Floats:
        """Each input's logits, or its embedding at whatever length."""
        rows = [encoded.ids for encoded in inputs]
        width = self.config["hidden_size"] if self.task == "embed" else len(self.labels)
        outputs = np.empty((len(rows), width), np.float32)
        for batch in batches(rows, fused=self.manifest.fused):
            outputs[batch] = self._run_batch([rows[index] for index in batch])
        return outputs

    def scores(self, outputs: Floats, dimensions: int | None = None) -> Floats:
        """A row for each input: its labels' scores, its one relevance, or its unit vector."""
        if self.task == "embed":
            return _unit_length(outputs, dimensions)
        if self.task == "rerank":
            return _sigmoid(outputs if len(self.labels) == 1 else np.diff(outputs))
        problem = self.config.get("problem_type")
        if problem == "regression":
            return outputs
        if problem == "multi_label_classification" or len(self.labels) == 1:
            return _sigmoid(outputs)
        return _softmax(outputs)

    def columns(self, scores: Floats) -> list[NDArray[Any]]:
        """Scores as the columns that they add to a table."""
        if self.task == "classify":
            return [np.array(self.labels)[scores.argmax(1)], scores.max(1)]
        return [scores[:, 0] if self.task == "rerank" else scores]

    def column_names(self, beside: Sequence[str]) -> list[str]:
        names = _COLUMN_NAMES[self.task]
        while {name.strip().casefold() for name in beside}.intersection(names):
            names = [f"predicted_{name}" for name in names]
        return names

    def _check_task(self, folder: StrPath) -> None:
        # Classifiers and rerankers both give logits, so either can be used as the other.
        if (self.task == "embed") != (self.manifest.task == "embed"):
            raise AmxError(
                f"{folder} was exported to {self.manifest.task}, not to {self.task}: "
                f"export it with --task {self.task}"
            )
        if self.task == "rerank" and len(self.labels) > 2:
            raise AmxError(f"A reranker has one or two labels, and {folder} has {len(self.labels)}")

    def _find_output(self, folder: StrPath) -> str:
        wanted = ["sentence_embedding", "last_hidden_state"] if self.task == "embed" else ["logits"]
        present = [value.name for value in self._session.get_outputs()]
        for name in wanted:
            if name in present:
                return name
        if len(present) > 1:
            raise AmxError(f"{folder} has no output {wanted[0]}, only {', '.join(present)}")
        return str(present[0])

    def _run_batch(self, rows: list[list[int]]) -> Floats:
        ids, mask = pad(rows)
        feed = {"input_ids": ids, "attention_mask": mask}
        if "position_ids" in self._inputs:
            feed["position_ids"] = np.indices(ids.shape)[1]
        output: Floats
        try:
            (output,) = self._session.run([self._output], feed)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise AmxError(f"The model could not run: {error}") from error
        if output.ndim == 3:  # Another exporter's feature extractor, which pools nothing.
            output = output[np.arange(len(rows)), mask.sum(1) - 1]
        return output


def _labels(config: dict[str, Any]) -> list[str]:
    # transformers leaves its default, two numbered labels, out of the file.
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    return [str(names[index]) for index in sorted(names, key=int)]


def _sigmoid(logits: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -logits))


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(weights / weights.sum(1, keepdims=True))


def _unit_length(vectors: Floats, dimensions: int | None) -> Floats:
    if dimensions is not None and not 1 <= dimensions <= vectors.shape[1]:
        raise AmxError(f"dimensions must be from 1 to {vectors.shape[1]}, not {dimensions}")
    vectors = vectors[:, :dimensions]
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(np.float32).tiny))
