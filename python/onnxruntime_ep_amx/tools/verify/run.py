"""From a folder and a file to a report, and an error unless the two models agree."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxruntime_ep_amx.jobs.cells import as_text
from onnxruntime_ep_amx.jobs.header import plain_name
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import read_manifest
from onnxruntime_ep_amx.terminal import printable
from onnxruntime_ep_amx.text.encoding import Encoded, special_tokens_warning
from onnxruntime_ep_amx.tools.verify import INSTALL_HINT
from onnxruntime_ep_amx.tools.verify.report import print_report

if TYPE_CHECKING:
    from onnxruntime_ep_amx.tools.verify.comparison import Comparison


def verify(
    folder: Path,
    input_for: Callable[[Scoring], InputSpec],
    *,
    label_column: str | None,
    rows: int | None,
    tolerance: float,
    checkpoint: str | None,
    as_task: str | None = None,
    **chosen: Any,
) -> None:
    """`chosen` has the settings and options of the task, which by default is the folder's."""
    scoring = Scoring.of(as_task or read_manifest(folder).task, folder, **chosen)
    kind, spec = _find_comparison(scoring.task.NAME), input_for(scoring)
    if kind.WITHOUT_QUERY and spec.path.is_file() and not _fits(spec):
        other = Scoring.of(kind.WITHOUT_QUERY, folder, **chosen)
        with suppress(AmxError):  # The user has named a column of queries.
            if _fits(texts := input_for(other)):
                scoring, kind, spec = other, _find_comparison(other.task.NAME), texts

    checksummed = check_weights(folder, reread=True)
    task = scoring.open()
    labels = kind.label_names(task) if label_column else None
    sample = _sample(scoring, spec, label_column, rows or kind.ROWS)
    sample = _without_failed(sample, scoring.encode(task, list(sample.values())))
    true_labels = _true_labels(labels, sample) if labels else None
    comparison = kind(scoring, task, sample, checkpoint)
    log.info(f"Running {len(sample):,} rows in both models")
    comparison.run()

    print_report(comparison, true_labels, checksummed=checksummed)
    count = len(comparison.rows)
    if spelling := sum(row.spells_special for row in comparison.encoded):
        log.warning(special_tokens_warning(spelling, count))
    if different := len(comparison.tokenized_differently()):
        raise AmxError(f"The token ids differ in {different:,} of {count:,} rows")
    if not (largest := np.max(comparison.differences)) <= tolerance:
        raise AmxError(f"Scores differ by up to {largest:.2g}, past the tolerance of {tolerance:g}")
    print(f"\nEvery score is within the tolerance of {tolerance:g}.")


def _find_comparison(task: str) -> "type[Comparison[Any]]":
    try:
        kind: type[Comparison[Any]] = import_module(f"{__package__}.references.{task}").Comparison
    except ImportError as error:
        raise AmxError(f"{INSTALL_HINT} ({error})") from error
    return kind


def _fits(spec: InputSpec) -> bool:
    """Whether the file has the columns."""
    with suppress(AmxError), open_table(spec):
        return len(spec.columns) <= 2
    return False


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


def _without_failed(sample: dict[int, Row], encoded: list[Encoded]) -> dict[int, Row]:
    errors = {number: row.error for number, row in zip(sample, encoded, strict=True) if row.error}
    for number, error in errors.items():
        log.warning(printable(f"Row {number} is left out: {error}"))
    if len(errors) == len(sample):
        raise AmxError("The input has no row that can be compared")
    return {number: row for number, row in sample.items() if number not in errors}


def _true_labels(labels: Sequence[str], rows: dict[int, Row]) -> list[int]:
    """A label is given by its name, or by its number."""
    known = {str(index): index for index in range(len(labels))}
    known |= {plain_name(name): index for index, name in enumerate(labels)}
    indices = []
    for number, row in rows.items():
        cell = as_text(row.cells["label"]) or ""
        if plain_name(cell) not in known:
            raise AmxError(f"Row {number} has the label {cell!r}, not one of {', '.join(labels)}")
        indices.append(known[plain_name(cell)])
    return indices
