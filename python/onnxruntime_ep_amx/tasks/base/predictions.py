"""From a score for each label to what a caller gets: predictions, or a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np

from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import ScoreFunction
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values, unique
from onnxruntime_ep_amx.tasks.base.options import Flag
from onnxruntime_ep_amx.tasks.base.rounds import Computation


@dataclass(frozen=True)
class Prediction:
    """The best label and its score, all scores and logits, and whether the text was cut."""

    label: str
    score: float
    scores: dict[str, float]
    truncated: bool
    logits: dict[str, float]


class Scores(NamedTuple):
    """Both are [inputs, labels]."""

    logits: Floats
    scores: Floats


@dataclass(frozen=True, kw_only=True)
class ScoreOptions:
    """Beside a task's other options."""

    scores: Annotated[bool, Flag("Add a column for each label's score.")] = False
    top_k: Annotated[int | None, Flag("List the best N labels.", "N", min=1)] = None
    threshold: Annotated[float | None, Flag("List the labels that score at least X.", "X")] = None
    logits: Annotated[bool, Flag("Add a column for each label's logit.")] = False

    @property
    def ranks(self) -> bool:
        return self.top_k is not None or self.threshold is not None


def predictions(labels: Sequence[str], done: Computation[Scores]) -> list[Prediction]:
    logits, scores = done.results
    return [
        Prediction(
            labels[best],
            its_scores[best],
            dict(zip(labels, its_scores, strict=True)),
            row.truncated,
            dict(zip(labels, its_logits, strict=True)),
        )
        for row, best, its_scores, its_logits in zip(
            done.inputs, scores.argmax(1), scores.tolist(), logits.tolist(), strict=True
        )
    ]


def score_columns(labels: Sequence[str], options: ScoreOptions) -> list[Column]:
    names = np.array(labels)
    columns = [
        Column("label", Kind.TEXT, lambda done: names[done.results.scores.argmax(1)]),
        Column("score", Kind.SCORE, lambda done: done.results.scores.max(1)),
    ]
    if options.ranks:
        fields = ("label", Kind.TEXT), ("score", Kind.SCORE)
        columns.append(Column("labels", Kind.RECORDS, partial(_ranked, labels, options), fields))
    for prefix, is_wanted in ("score", options.scores), ("logit", options.logits):
        for index, label in enumerate(unique(labels) if is_wanted else []):
            values = partial(_of_label, f"{prefix}s", index)
            columns.append(Column(f"{prefix}_{label}", Kind.SCORE, values))
    return columns


def warn_of_unwritten_labels(
    labels: Sequence[str], function: ScoreFunction, options: ScoreOptions
) -> None:
    is_independent = function != "softmax" and len(labels) > 1
    if is_independent and not (options.ranks or options.scores or options.logits):
        log.warning(
            "This model scores each of its labels on its own, and only the best is written: "
            "add --threshold 0.5, --top-k N or --scores for the others"
        )


def _ranked(labels: Sequence[str], options: ScoreOptions, done: Computation[Scores]) -> Values:
    ranked = []
    for row in done.results.scores:
        best = np.argsort(-row, kind="stable")[: options.top_k]
        if options.threshold is not None:
            best = best[row[best] >= np.float32(options.threshold)]
        ranked.append([{"label": labels[at], "score": row.item(at)} for at in best])
    return ranked


def _of_label(field: str, index: int, done: Computation[Scores]) -> Values:
    return np.asarray(getattr(done.results, field)[:, index])
