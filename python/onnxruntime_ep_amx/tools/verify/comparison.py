"""An exported model beside its reference, on some rows. references/ has one for each task."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

import numpy as np

from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Reference, Result

TaskT = TypeVar("TaskT", bound=AnyTask)


class Comparison(ABC, Generic[TaskT]):
    ROWS: ClassVar[int] = 200  # Unless the user says how many.
    MEASURE: ClassVar[str] = "Score difference"
    WITHOUT_QUERY: ClassVar[str | None] = None  # The task for a file that has no queries.

    # `run` leaves these, a row at each index.
    exported: list[Result]
    original: list[Result]
    differences: list[float]
    seconds: tuple[float, float]  # Of the two models, from text to result, a row at a time.

    def __init__(
        self, scoring: Scoring, task: TaskT, rows: dict[int, Row], checkpoint: str | None
    ) -> None:
        """`rows` are by their number in the file, from 1."""
        self.scoring, self.task, self.rows = scoring, task, rows
        self.encoded = scoring.encode(task, list(rows.values()))
        self.reference = Reference(task.model.manifest, scoring, checkpoint, self.open_library)

    @abstractmethod
    def open_library(self, files: Files, overrides: Overrides) -> Library:
        """What a user would run without this package."""

    @abstractmethod
    def run_exported(self, encoded: list[Encoded]) -> list[Result]: ...

    @staticmethod
    def label_names(task: TaskT) -> Sequence[str]:
        """What a column of true labels may hold."""
        raise AmxError(f"A model to {task.NAME} has no labels to compare --label-column with")

    def run(self) -> None:
        scoring, task, rows = self.scoring, self.task, list(self.rows.values())
        # The scores come from batches, as a job's do. That run also pays for reading the weights.
        self.exported = self.run_exported(self.encoded)
        self.reference.run(rows[0].texts)
        began = time.perf_counter()
        for row in rows:
            scoring.score(task, [row], scoring.encode(task, [row]))
        halfway = time.perf_counter()
        self.original = [self.reference.run(row.texts) for row in rows]
        self.seconds = halfway - began, time.perf_counter() - halfway
        self.differences = [self.difference(a.scores, b.scores) for a, b in self.pairs()]

    def difference(self, ours: Floats, theirs: Floats) -> float:
        """The largest in any score. A raw logit's is relative to its size, if that is above 1."""
        check_sizes(ours, theirs)
        return float((np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)).max(initial=0))

    def agreement(self, true_labels: Sequence[int] | None) -> dict[str, str]:
        """The task's own lines of the report."""
        return {}

    def shown(self, result: Result) -> str | None:
        """In the table of the rows that differ most, if there is a short way to say it."""
        return None

    def pairs(self) -> list[tuple[Result, Result]]:
        return list(zip(self.exported, self.original, strict=True))

    def tokenized_differently(self) -> list[int]:
        """The indices of those rows."""
        return [at for at, (ours, theirs) in enumerate(self.pairs()) if ours.ids != theirs.ids]

    def same_answers(self, within: str = "") -> str:
        differ = sum(ours.answer != theirs.answer for ours, theirs in self.pairs())
        return f"{1 - differ / len(self.rows):.2%} of rows{within} ({differ} differ)"


class WindowedComparison(Comparison[TaskT]):
    """Of a score for every token of every window."""

    def difference(self, ours: Floats, theirs: Floats) -> float:
        """A text that is tokenized differently has another number of scores."""
        size = max(len(ours), len(theirs))
        return super().difference(*(np.pad(it, (0, size - len(it))) for it in (ours, theirs)))


def check_sizes(ours: Floats, theirs: Floats) -> None:
    if ours.shape != theirs.shape:
        raise AmxError("The checkpoint's outputs have another size than the exported model's")
