"""Both models' scores on a sample of a file."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.header import plain_name
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.jobs.scoring import Row, Scoring, Source
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.model import Floats, Model
from onnxruntime_ep_amx.sessions import default_threads
from onnxruntime_ep_amx.verify.reference import Reference


@dataclass(frozen=True)
class Side:
    scores: Floats
    seconds: float


@dataclass(frozen=True)
class Comparison:
    model: Model
    rows: dict[int, Row]  # By their number in the file, from 1.
    true_labels: NDArray[np.int64] | None
    exported: Side
    original: Side
    truncated: int
    tokenized_differently: int

    @property
    def differences(self) -> Floats:
        """Each row's largest difference in a score, or the distance of its two unit vectors."""
        order = 2 if self.model.task == "embed" else np.inf
        gaps = self.exported.scores - self.original.scores
        return np.asarray(np.linalg.norm(gaps, order, axis=1))


def compare(
    scoring: Scoring,
    source: Source,
    label_column: str | None,
    count: int,
    checkpoint: str | None,
    threads: int | None,
) -> Comparison:
    model = scoring.open(threads)
    if label_column and model.task == "embed":
        raise AmxError("An embedder has no labels to compare --label-column with")
    rows = _sample(scoring, source, label_column, count)
    true_labels = _true_labels(model, rows) if label_column else None
    encoded = scoring.encode(model, list(rows.values()))
    reference = Reference(model, scoring.folder, checkpoint, threads or default_threads())
    their_ids = [
        reference.tokenize(row.texts, ours)
        for row, ours in zip(rows.values(), encoded, strict=True)
    ]

    def timed(run: Callable[[slice], Floats]) -> Side:
        run(slice(1))  # A first run also pays for reading the weights.
        began = time.perf_counter()
        outputs = run(slice(None))
        return Side(model.scores(outputs), time.perf_counter() - began)

    notice(f"Running {len(rows):,} rows in both models")
    exported = timed(lambda part: model.run(encoded[part]))
    original = timed(lambda part: reference.run(their_ids[part]))
    if exported.scores.shape != original.scores.shape:
        raise AmxError("The checkpoint's outputs have another size than the exported model's")
    return Comparison(
        model,
        rows,
        true_labels,
        exported,
        original,
        truncated=sum(row.truncated for row in encoded),
        tokenized_differently=sum(a.ids != b for a, b in zip(encoded, their_ids, strict=True)),
    )


def _sample(
    scoring: Scoring, source: Source, label_column: str | None, count: int
) -> dict[int, Row]:
    """Evenly spaced rows, as files are often sorted by label."""
    with open_table(source) as table:
        label = [table.find(label_column).text] if label_column else []
        count = min(count, table.length)
        chosen = {1 + index * table.length // count for index in range(count)}
        rows = enumerate(table.rows(source.columns, label), 1)
        sample = {number: row for number, row in rows if number in chosen and scoring.has_text(row)}
    if not sample:
        raise AmxError("The input has no text to compare on")
    return sample


def _true_labels(model: Model, rows: dict[int, Row]) -> NDArray[np.int64]:
    """A label is given by its name, or by its number."""
    labels = ["0", "1"] if model.task == "rerank" and len(model.labels) == 1 else model.labels
    known = {str(index): index for index in range(len(labels))}
    known |= {plain_name(name): index for index, name in enumerate(labels)}
    indices = []
    for number, row in rows.items():
        cell = row.cells[0] or ""
        if plain_name(cell) not in known:
            raise AmxError(f"Row {number} has the label {cell!r}, not one of {', '.join(labels)}")
        indices.append(known[plain_name(cell)])
    return np.array(indices, np.int64)
