"""Both models' scores on a sample of a file."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.cells import as_text
from onnxruntime_ep_amx.jobs.header import plain_name
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.resources import default_threads
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.tasks.generate import GenerateTask
from onnxruntime_ep_amx.tasks.tag import TagTask
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify.reference import Call, Origin, Reference
from onnxruntime_ep_amx.tools.verify.replies import ReplyComparison, compare_replies

_WITHOUT_LABELS = {"embed": "An embedder", "tag": "A token classifier", "generate": "A generator"}


@dataclass(frozen=True)
class Side:
    ids: list[list[int]]
    scores: Floats
    seconds: float  # From text to score, one row at a time.
    entities: Sequence[list[tuple[str, int, int]] | None] = ()


@dataclass(frozen=True)
class Comparison:
    task: AnyTask
    reference: Reference
    rows: dict[int, Row]  # By their number in the file, from 1.
    encoded: list[Encoded]
    true_labels: NDArray[np.int64] | None
    exported: Side
    original: Side
    checksummed: bool

    @property
    def differences(self) -> Floats:
        """Each row's largest difference in a score, or the distance of its two unit vectors.

        A raw logit's is taken relative to its size, where that is above 1.
        """
        expected = self.original.scores
        gaps = (self.exported.scores - expected) / np.maximum(np.abs(expected), 1)
        return np.asarray(np.linalg.norm(gaps, 2 if self.task.NAME == "embed" else np.inf, axis=1))

    @property
    def prompts(self) -> list[tuple[list[int], list[int]]]:
        """Each row's ids, in the exported model and in the reference."""
        return list(zip(self.exported.ids, self.original.ids, strict=True))


def tokenized_differently(comparison: Comparison | ReplyComparison) -> list[int]:
    """The indices of those rows."""
    return [index for index, (ours, theirs) in enumerate(comparison.prompts) if ours != theirs]


def compare(
    scoring: Scoring,
    spec: InputSpec,
    label_column: str | None,
    count: int,
    checkpoint: str | None,
) -> Comparison | ReplyComparison:
    checksummed = check_weights(scoring.folder, reread=True)
    task, options, settings = scoring.open(), scoring.options, scoring.settings
    if label_column and (kind := _WITHOUT_LABELS.get(task.NAME)):
        raise AmxError(f"{kind} has no labels to compare --label-column with")
    rows = _sample(scoring, spec, label_column, count)
    true_labels = _true_labels(task, rows) if label_column else None
    encoded = scoring.encode(task, list(rows.values()))
    call = Call(options.instruction, options.prompt_name, settings.special_tokens)
    reference = Reference(_origin(task, checkpoint), call, settings.threads or default_threads())

    log.info(f"Running {len(rows):,} rows in both models")
    if isinstance(task, GenerateTask):
        return compare_replies(task, reference, rows, encoded, checksummed)
    # The scores come from batches, as a job's do. That run also pays for reading the weights.
    ids, scores, entities = _run(task, options, encoded)
    began = time.perf_counter()
    for row in rows.values():
        scoring.score(task, [row], scoring.encode(task, [row]))
    exported_seconds = time.perf_counter() - began

    reference.run(next(iter(rows.values())).texts)
    began = time.perf_counter()
    results = [reference.run(row.texts) for row in rows.values()]
    original_seconds = time.perf_counter() - began
    its_ids, its_scores, its_entities = zip(*results, strict=True)
    if task.NAME != "tag" and len(scores[0]) != len(its_scores[0]):
        raise AmxError("The checkpoint's outputs have another size than the exported model's")
    width = max(map(len, [*scores, *its_scores]))
    exported = Side(ids, _stacked(scores, width), exported_seconds, entities)
    original = Side(list(its_ids), _stacked(its_scores, width), original_seconds, its_entities)
    return Comparison(task, reference, rows, encoded, true_labels, exported, original, checksummed)


def _run(
    task: AnyTask, options: TaskOptions, encoded: list[Encoded]
) -> tuple[list[list[int]], list[Floats], list[list[tuple[str, int, int]]]]:
    """Each row's ids, scores and entities. A token classifier's scores are those of every token."""
    results = task.compute(encoded, options).results
    if not isinstance(task, TagTask):
        scores = results.scores if task.NAME == "classify" else results.reshape(len(encoded), -1)
        return [row.ids for row in encoded], list(scores), []
    windows = [[window.row for window in task.windows.split(row.text)] for row in encoded]
    return (
        [[id for window in each for id in window.ids] for each in windows],
        [np.concatenate([*map(task.token_scores, task.run(each))]).ravel() for each in windows],
        [[(it.label, it.start, it.end) for it in each] for each in results],
    )


def _stacked(rows: Sequence[Floats], width: int) -> Floats:
    return np.stack([np.pad(row, (0, width - len(row))) for row in rows])


def _origin(task: AnyTask, checkpoint: str | None) -> Origin:
    manifest = task.model.manifest
    if (source := checkpoint or manifest.source) is None:
        raise AmxError("The export does not say where it came from: name that with --checkpoint")
    revision = None if checkpoint else manifest.revision
    base = manifest.base, manifest.base_revision
    return Origin(source, revision, *base, task.NAME, len(task.labels), manifest.overrides)


def _sample(
    scoring: Scoring, spec: InputSpec, label_column: str | None, count: int
) -> dict[int, Row]:
    """Evenly spaced rows, as files are often sorted by label."""
    with open_table(spec) as table:
        label, length = table.find(label_column) if label_column else "", table.length or 0
        count = min(count, length)
        chosen = {1 + index * length // count for index in range(count)}
        sample = {
            number: Row(row.texts, {"label": row.cells.get(label)})
            for number, row in enumerate(table.rows(), 1)
            if number in chosen and scoring.has_text(row)
        }
    if not sample:
        raise AmxError("The input has no text to compare on")
    return sample


def _true_labels(task: AnyTask, rows: dict[int, Row]) -> NDArray[np.int64]:
    """A label is given by its name, or by its number."""
    labels = ["0", "1"] if task.NAME == "rerank" and len(task.labels) == 1 else task.labels
    known = {str(index): index for index in range(len(labels))}
    known |= {plain_name(name): index for index, name in enumerate(labels)}
    indices = []
    for number, row in rows.items():
        cell = as_text(row.cells["label"]) or ""
        if plain_name(cell) not in known:
            raise AmxError(f"Row {number} has the label {cell!r}, not one of {', '.join(labels)}")
        indices.append(known[plain_name(cell)])
    return np.array(indices, np.int64)
