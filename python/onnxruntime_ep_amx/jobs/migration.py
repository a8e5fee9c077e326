"""The finished rows of a job that release 0.1.0 began, whose record is of version 1.

That release misread some inputs, so its results are kept only up to the first row that it may
have misread. The rows from there on are scored again.
"""

import csv
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

import numpy as np

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.reading import Table
from onnxruntime_ep_amx.jobs.results import Column, Extras, Kind, Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.writing import OutputFile
from onnxruntime_ep_amx.messages import log

_WINDOW_ROWS = 256
# What it did for each setting that came later.
_LATER_SETTINGS = {"special_tokens": False, "prompt_name": None, "normalize": True, "raw": False}


def finished_windows(
    file: OutputFile, job: dict[str, Any], table: Table, format: Format, results: Sequence[Column]
) -> Iterator[Scored]:
    record = file.unfinished
    record |= _LATER_SETTINGS | vars(Extras()) | {"input": record["input"][1]}
    settings = {key: value for key, value in job.items() if key != "header"}
    file.require(settings | {"input": _input_digest(table)})

    kept = 0
    with file.growing.open(encoding="utf-8", errors="replace", newline="") as lines:
        stored = islice(_stored_results(lines, format, results), record["rows"])
        pairs = _read_rightly(table, stored)
        while window := list(islice(pairs, _WINDOW_ROWS)):
            rows, values = zip(*window, strict=True)
            has_text = [each[-1] is not None for each in values]
            columns = [
                np.array(
                    [each[index] for each in values if each[-1] is not None],
                    object if column.kind is Kind.LABEL else np.float32,
                )
                for index, column in enumerate(results)
            ]
            if results[0].kind is Kind.VECTOR and not any(has_text):
                columns = [np.empty((0, 1), np.float32)]
            yield Scored(list(rows), has_text, list(columns))
            kept += len(rows)
    if kept < record["rows"]:
        log.warning(f"An earlier release may have misread row {kept + 1:,}: scoring again from it")


def _stored_results(
    lines: Iterable[str], format: Format, results: Sequence[Column]
) -> Iterator[list[Any]]:
    """Up to the first row that was written wrongly. Results for Parquet were JSON Lines."""
    try:
        if not format.is_delimited:
            for stored in map(json.loads, lines):
                yield [stored[column.name] for column in results]
            return
        reader = csv.reader(lines, delimiter="," if format is Format.CSV else "\t")
        width = len(next(reader))
        for cells in reader:
            if len(cells) != width:
                return
            yield [
                cell if column.kind is Kind.LABEL else json.loads(cell or "null")
                for column, cell in zip(results, cells[-len(results) :], strict=True)
            ]
    except (ValueError, KeyError):
        return


def _read_rightly(table: Table, stored: Iterator[list[Any]]) -> Iterator[tuple[Row, list[Any]]]:
    """It guessed at odd quoting, changed a CR in a cell, and scored any value as its spelling."""
    for row, values in zip(table.rows() if table.is_standard else [], stored, strict=False):
        for key in table.text_keys:
            cell = row.cells.get(key)
            if not isinstance(cell, str | int | None) or (table.header and "\r" in str(cell)):
                return
        yield row, values


def _input_digest(table: Table) -> str:
    """Of a Parquet file itself, and of the copy that it made of any other."""
    shard, digest = table.shards[0], hashlib.sha256()
    with ExitStack() as cleanup:
        if table.is_parquet:
            file = shard.open(cleanup)
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()
        lines: Iterable[str] = shard.open_text(cleanup, table.source.encoding, newline=None)
        if table.header:
            lines = chain("\n" * table.header.end, islice(lines, table.header.end, None))
        elif not table.has_objects:
            lines = (f"{row.json}\n" for row in table.rows())
        for line in lines:
            digest.update(line.encode())
    return digest.hexdigest()
