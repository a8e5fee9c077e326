"""The finished rows of a job that an earlier release began, whose record is of version 1 or 2.

Their results are kept up to the first row that would now get others, and are written again beside
today's spelling of its cells. The rows from there on are scored again.
"""

import csv
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from onnxruntime_ep_amx.jobs.data_sets import is_data_set
from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.reading import Table
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.jobs.writing import OutputFile, add_to_digest
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.stored.cache import cache_folder
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind
from onnxruntime_ep_amx.tasks.base.task import AnyTask

_WINDOW_ROWS = 256


@dataclass
class EarlierJob:
    file: OutputFile
    scoring: Scoring
    task: AnyTask
    table: Table
    results: Sequence[Column]

    def finished_windows(self, job: dict[str, Any]) -> Iterator[Scored]:
        """`job` is what identifies this one today. Another job's rows are refused."""
        record = self.file.unfinished
        if self.file.version == 1:
            record["input"] = record["input"][1]
        self.file.require({key: job[key] for key in job if key not in ("header", "model")})
        causes = [self._model_change(), self._input_change(), self.task.change_since_job_2]
        cause, kept = next(filter(None, causes), None), 0
        pairs = zip(self.table.rows(), islice(self._stored_results(), record["rows"]), strict=False)
        while not cause and (window := list(islice(pairs, _WINDOW_ROWS))):
            count, cause = self._unchanged([row for row, _ in window])
            if count:
                yield self._scored(window[:count])
            kept += count
        if kept < record["rows"]:
            cause = cause or "its results cannot be read from there on"
            log.warning(
                f"An earlier release began this job, and {cause}: "
                f"scoring again from row {kept + 1:,}"
            )

    def _model_change(self) -> str | None:
        files = self.scoring.model_files()
        found = [[file.stat().st_size, file.stat().st_mtime_ns] for file in files]
        is_newer = max(time for _, time in found) > self.file.stopped_at
        is_exported_again = is_newer or self.scoring.folder.is_relative_to(cache_folder())
        if is_exported_again and found != self.file.unfinished.get("model"):
            return "the model has been exported again since"
        self.file.require({"model": found})
        return None

    def _input_change(self) -> str | None:
        table = self.table
        if self.file.version == 1:
            self.file.require({"input": _digest_of_version_1(table)})
            return None if table.is_standard else "it may have misread the input"
        digest = hashlib.sha256()
        add_to_digest(digest, islice(table.rows(), self.file.unfinished["rows"]))
        is_read_as_before = (
            table.is_standard
            and table.format is not Format.PARQUET
            and not is_data_set(table.spec.path)
        )
        if not is_read_as_before and digest.hexdigest() != self.file.unfinished.get("input"):
            return "it read other cells from the input"
        self.file.require({"input": digest.hexdigest()})
        return None

    def _unchanged(self, rows: list[Row]) -> tuple[int, str | None]:
        """How many of them get the results that they got, and why the next does not."""
        stored = read_config(self.scoring.folder)[MANIFEST_KEY]
        cuts_otherwise = stored["format_version"] == 1 or stored.get("format_1_truncation")
        for index, row in enumerate(rows):
            if any(self._was_misread(row.cells.get(key)) for key in self.table.text_keys):
                return index, "it may have misread a text"
            if cuts_otherwise and any(it.truncated for it in self.scoring.encode(self.task, [row])):
                return index, "it cut long texts in another way"
        return len(rows), None

    def _was_misread(self, cell: Any) -> bool:
        """Both respelled `1.10`. The first also changed a CR, and scored a list as its spelling."""
        if self.file.version == 1:
            has_return = bool(self.table.header) and "\r" in str(cell)
            return has_return or not isinstance(cell, str | int | None)
        return isinstance(cell, Decimal)

    def _stored_results(self) -> Iterator[list[Any]]:
        """Up to the first that is damaged. In version 1, Parquet's were JSON Lines."""
        format, growing = self.file.format, self.file.growing
        with suppress(ValueError, KeyError):
            if format is Format.PARQUET and self.file.version == 2:
                from onnxruntime_ep_amx.jobs.result_batches import read_batches

                for batch in read_batches(growing):
                    yield from (list(row.values()) for row in batch.to_pylist())
            else:
                with growing.open(encoding="utf-8", errors="replace", newline="") as lines:
                    yield from _written_results(lines, format, self.results)

    def _scored(self, pairs: list[tuple[Row, list[Any]]]) -> Scored:
        has_text = [values[-1] is not None for _, values in pairs]
        computed = [values for _, values in pairs if values[-1] is not None]
        columns: list[Any] = []
        for index, column in enumerate(self.results):
            values = [each[index] for each in computed]
            if column.kind is Kind.VECTOR and not values:
                columns.append(np.empty((0, 1), np.float32))
            elif column.kind in (Kind.SCORE, Kind.VECTOR):
                columns.append(np.array(values, np.float32))
            else:
                columns.append(values)
        return Scored([row for row, _ in pairs], has_text, columns)


def _written_results(
    lines: Iterable[str], format: Format, results: Sequence[Column]
) -> Iterator[list[Any]]:
    if not format.is_delimited:
        for stored in map(json.loads, lines):
            yield [stored[column.name] for column in results]
        return
    reader = csv.reader(lines, delimiter="," if format is Format.CSV else "\t")
    width = len(next(reader, []))
    for cells in takewhile(lambda cells: len(cells) == width, reader):
        yield [
            cell if column.kind is Kind.TEXT else json.loads(cell or "null")
            for column, cell in zip(results, cells[-len(results) :], strict=True)
        ]


def _digest_of_version_1(table: Table) -> str:
    """Of a Parquet file itself, and of the copy that it made of any other."""
    shard, digest = table.shards[0], hashlib.sha256()
    with ExitStack() as cleanup:
        if table.format is Format.PARQUET:
            file = shard.open(cleanup)
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()
        lines: Iterable[str] = shard.open_text(cleanup, table.spec.encoding, newline=None)
        if table.header:
            lines = chain("\n" * table.header.end, islice(lines, table.header.end, None))
        elif not table.has_objects:
            lines = (f"{row.json}\n" for row in table.rows())
        for line in lines:
            digest.update(line.encode())
    return digest.hexdigest()
