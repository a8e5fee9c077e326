"""Classifier, Reranker and Embedder: an exported folder, used on texts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from numpy.typing import NDArray

from onnxruntime_ep_amx.folder import StrPath
from onnxruntime_ep_amx.messages import notice
from onnxruntime_ep_amx.model import Floats, Model

Batch = Mapping[str, NDArray[Any]]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Prediction:
    """The best label with its score, every label's score, and whether the text was cut."""

    label: str
    score: float
    scores: dict[str, float]
    truncated: bool


class _Task:
    _TASK: ClassVar[str]

    def __init__(
        self, folder: StrPath, *, threads: int | None = None, max_tokens: int | None = None
    ) -> None:
        """`threads` defaults to the CPUs this process may use, `max_tokens` to the export's."""
        self._model = Model(folder, self._TASK, threads, max_tokens)

    def _scores(
        self,
        inputs: Iterable[Sequence[str]],
        instruction: str | None = None,
        dimensions: int | None = None,
    ) -> Floats:
        model = self._model
        encoded = [model.prompt.encode(texts, instruction) for texts in inputs]
        if cut := sum(row.truncated for row in encoded):
            notice(f"{cut} of {len(encoded)} texts were truncated to {model.max_tokens} tokens")
        return model.scores(model.run(encoded), dimensions)

    def _extend(self, batch: Batch, scores: Floats) -> Batch:
        names = self._model.column_names(beside=list(batch))
        return {**batch, **dict(zip(names, self._model.columns(scores), strict=True))}


class Classifier(_Task):
    """Labels texts, or pairs of texts."""

    _TASK = "classify"

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[Prediction]:
        model = self._model
        encoded = [model.prompt.encode(_as_input(item)) for item in _listed(texts)]
        predictions = []
        for row, scores in zip(encoded, model.scores(model.run(encoded)), strict=True):
            best = scores.argmax()
            by_label = dict(zip(model.labels, scores.tolist(), strict=True))
            predictions.append(
                Prediction(model.labels[best], float(scores[best]), by_label, row.truncated)
            )
        return predictions

    def __call__(self, batch: Batch, column: str = "text") -> Batch:
        """For Ray Data's `map_batches`: adds `label` and `score`."""
        return self._extend(batch, self._scores([text] for text in batch[column]))


class Reranker(_Task):
    """Scores how well documents answer a query."""

    _TASK = "rerank"

    def score(self, query: str, documents: Iterable[str], instruction: str | None = None) -> Floats:
        """Each document's relevance, from 0 to 1."""
        return self._scores(([query, text] for text in _listed(documents)), instruction)[:, 0]

    def __call__(
        self,
        batch: Batch,
        column: str = "document",
        query_column: str = "query",
        instruction: str | None = None,
    ) -> Batch:
        """For Ray Data's `map_batches`: adds `score`."""
        pairs = zip(batch[query_column], batch[column], strict=True)
        return self._extend(batch, self._scores(pairs, instruction))


class Embedder(_Task):
    """Turns texts into vectors of unit length."""

    _TASK = "embed"

    def encode(
        self, texts: Iterable[str], instruction: str | None = None, dimensions: int | None = None
    ) -> Floats:
        """Give queries an `instruction`, and documents none. `dimensions` keeps the first ones."""
        return self._scores(([text] for text in _listed(texts)), instruction, dimensions)

    def __call__(
        self,
        batch: Batch,
        column: str = "text",
        instruction: str | None = None,
        dimensions: int | None = None,
    ) -> Batch:
        """For Ray Data's `map_batches`: adds `embedding`."""
        return self._extend(batch, self.encode(batch[column], instruction, dimensions))


def _listed(items: Iterable[Item]) -> Iterable[Item | str]:
    """A lone string is one text, not a list of characters."""
    return [items] if isinstance(items, str) else items


def _as_input(item: str | Sequence[str]) -> Sequence[str]:
    is_pair = isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping)
    return list(item) if is_pair else [item]  # type: ignore[list-item]
