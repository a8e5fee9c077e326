"""Rows and their results as lines of CSV, TSV or JSON."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.results import Column, Kind, Scored, Values, short_floats
from onnxruntime_ep_amx.jobs.rows import Notices, Row, as_json, as_text
from onnxruntime_ep_amx.messages import AmxError

_FORMULA = re.compile(r"\s*(=|[-+@]\s*\S)")
_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")
_LINE_BREAK = re.compile(r"\r\n?|\n")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


class Lines:
    """`kept` has the key and the name of each column of the input."""

    def __init__(self, format: Format, kept: Mapping[str, str], results: Sequence[Column]) -> None:
        self._format, self._kept, self._results = format, kept, results
        self._names = [column.name for column in results]
        self._notices = Notices()

    def header(self) -> bytes:
        names = [*self._kept.values(), *self._names]
        return _utf8(self._delimited([names])) if self._format.is_delimited else b""

    def render(self, scored: Scored) -> bytes:
        is_json = self._format is Format.JSONL
        columns = [
            _spelled(column.kind, values, is_json)
            for column, values in zip(self._results, scored.values, strict=True)
        ]
        computed = zip(*columns, strict=True)
        missing = ["null" if is_json else ""] * len(columns)
        results = (next(computed) if has_text else missing for has_text in scored.has_text)
        rows = zip(scored.rows, results, strict=True)
        if is_json:
            return _utf8(self._objects(rows))
        return _utf8(self._delimited([*self._cells(row), *result] for row, result in rows))

    def _objects(self, rows: Iterable[tuple[Row, Sequence[str]]]) -> Iterator[str]:
        """An object that the reader has accepted keeps its spelling, and so its numbers do."""
        keys = [f"{_to_json(name)}: " for name in self._names]
        for row, result in rows:
            if row.json is None:
                kept = ",".join(
                    f"{_to_json(key)}:{as_json(row.cells.get(key))}" for key in self._kept
                )
            elif taken := row.cells.keys() & self._names:
                raise AmxError(
                    f"The key {min(taken)!r} in {row.place} is also the name of a result. Save the "
                    "input as a file, whose keys are all seen before the results are named"
                )
            else:
                kept = _LINE_BREAK.sub(" ", row.json[1:-1].strip())
            added = ", ".join(map(str.__add__, keys, result))
            yield f"{{{kept}, {added}}}\n" if kept else f"{{{added}}}\n"

    def _cells(self, row: Row) -> Iterator[str | None]:
        if row.json and not row.cells.keys() <= self._kept.keys():
            self._notices.give(
                "key",
                f"Keys that the first rows lacked have no column, first in {row.place}: "
                "--output-format jsonl keeps them",
            )
        return map(as_text, map(row.cells.get, self._kept))

    def _delimited(self, rows: Iterable[Sequence[str | None]]) -> Iterator[str]:
        lines: list[str] = []
        # The writer quotes only the line breaks that it ends its own lines with, so it gets both.
        csv.writer(
            SimpleNamespace(write=lines.append),
            delimiter="," if self._format is Format.CSV else "\t",
            lineterminator="\r\n",
        ).writerows(map(self._inert, row) for row in rows)
        return (line[:-2] + "\n" for line in lines)

    def _inert(self, cell: str | None) -> str | None:
        """A spreadsheet shows a cell that starts with an apostrophe as text."""
        if cell and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
            self._notices.give(
                "formula",
                "Cells that a spreadsheet would open as formulas get an apostrophe in front. "
                "JSON Lines and Parquet keep them as they are",
            )
            return f"'{cell}"
        return cell


def _utf8(lines: Iterable[str]) -> bytes:
    """Half an emoji has no UTF-8, and is written as JSON spells it."""
    return "".join(lines).encode(errors="backslashreplace")


def _spelled(kind: Kind, values: Values, is_json: bool) -> list[str]:
    if kind is Kind.VECTOR:
        return _spelled_vectors(np.asarray(values))
    if kind is Kind.SCORE:
        return _to_json(short_floats(np.asarray(values)))[1:-1].replace(",", "").split()
    if kind is Kind.FLAG:
        return ["true" if value else "false" for value in values]
    return list(map(_to_json, values)) if is_json or kind is Kind.RECORDS else list(values)


def _spelled_vectors(vectors: Any) -> list[str]:
    """Arrow finds a float32's shortest spelling several times faster than NumPy does."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from onnxruntime_ep_amx.jobs.parquet_output import vector_array

    if not np.isfinite(vectors).all():  # Arrow's words for these are not those of Python's json.
        return [_to_json(short_floats(vector)) for vector in vectors]
    numbers = vector_array(vectors).cast(pa.list_(pa.string()))
    return [f"[{joined}]" for joined in pc.binary_join(numbers, ", ").to_pylist()]
