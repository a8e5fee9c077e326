"""The columns that a job adds, computed from a model's logits and scores."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.rows import Row, unique
from onnxruntime_ep_amx.running.entities import Entity

Values = NDArray[Any] | list[Any]  # One for each row that has a text.


class Kind(Enum):
    """What a column holds. rendering.py and parquet_output.py know how to write each."""

    LABEL = auto()
    SCORE = auto()
    FLAG = auto()
    OFFSET = auto()  # Only within records.
    VECTOR = auto()
    RECORDS = auto()  # For each row, a list of objects with the column's `fields`.


_LABEL_AND_SCORE = ("label", Kind.LABEL), ("score", Kind.SCORE)


class Outputs(NamedTuple):
    logits: NDArray[np.float32]
    scores: NDArray[np.float32]
    truncated: NDArray[np.bool_]
    entities: Sequence[Sequence[Entity]] = ()


class Column(NamedTuple):
    name: str
    kind: Kind
    compute: Callable[[Outputs], Values]
    fields: tuple[tuple[str, Kind], ...] = ()


class Scored(NamedTuple):
    rows: list[Row]
    has_text: list[bool]
    values: list[Values]  # For each column.
    tokens: int = 0
    truncated: int = 0
    spelling_special: int = 0


@dataclass(frozen=True)
class Extras:
    """The columns that a user can ask for."""

    scores: bool = False
    top_k: int | None = None
    threshold: float | None = None
    logits: bool = False
    mark_truncated: bool = False

    @property
    def ranks(self) -> bool:
        return self.top_k is not None or self.threshold is not None


def result_columns(
    task: str, labels: Sequence[str], extras: Extras, beside: Iterable[str]
) -> list[Column]:
    """Their names start with `predicted_` if the input has one of them."""
    if task == "classify":
        columns = _classifier_columns(labels, extras)
    elif task == "rerank":
        columns = [Column("score", Kind.SCORE, lambda outputs: outputs.scores[:, 0])]
    elif task == "tag":
        offsets = ("start", Kind.OFFSET), ("end", Kind.OFFSET)
        columns = [Column("entities", Kind.RECORDS, _entities, (*_LABEL_AND_SCORE, *offsets))]
    else:
        columns = [Column("embedding", Kind.VECTOR, lambda outputs: outputs.scores)]
    if extras.mark_truncated:
        columns.append(Column("truncated", Kind.FLAG, lambda outputs: outputs.truncated))
    taken = {name.strip().casefold() for name in beside}
    while any(column.name.casefold() in taken for column in columns):
        columns = [column._replace(name=f"predicted_{column.name}") for column in columns]
    return columns


def short_floats(values: NDArray[np.float32]) -> list[float]:
    """Each keeps the few digits that identify it as a float32."""
    return list(map(float, values.astype(str)))


def _classifier_columns(labels: Sequence[str], extras: Extras) -> list[Column]:
    names = np.array(labels, object)
    columns = [
        Column("label", Kind.LABEL, lambda outputs: names[outputs.scores.argmax(1)]),
        Column("score", Kind.SCORE, lambda outputs: outputs.scores.max(1)),
    ]
    if extras.ranks:
        columns.append(
            Column(
                "labels",
                Kind.RECORDS,
                lambda it: _ranked(it.scores, labels, extras),
                _LABEL_AND_SCORE,
            )
        )
    for prefix, is_wanted in ("score", extras.scores), ("logit", extras.logits):
        for index, label in enumerate(unique(labels) if is_wanted else []):
            columns.append(Column(f"{prefix}_{label}", Kind.SCORE, _one_of(f"{prefix}s", index)))
    return columns


def _entities(outputs: Outputs) -> Values:
    return [
        [asdict(entity) | {"score": float(str(np.float32(entity.score)))} for entity in each]
        for each in outputs.entities
    ]


def _one_of(output: str, index: int) -> Callable[[Outputs], Values]:
    return lambda outputs: getattr(outputs, output)[:, index]


def _ranked(scores: NDArray[np.float32], labels: Sequence[str], extras: Extras) -> Values:
    ranked = []
    for row in scores:
        best = np.argsort(-row, kind="stable")[: extras.top_k]
        if extras.threshold is not None:
            best = best[row[best] >= np.float32(extras.threshold)]
        pairs = zip(best, short_floats(row[best]), strict=True)
        ranked.append([{"label": labels[index], "score": score} for index, score in pairs])
    return ranked
