"""Rows and their results as lines of CSV, TSV or JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxruntime_ep_amx.jobs.cells import as_json, as_text
from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.offsets import with_written_offsets
from onnxruntime_ep_amx.jobs.results import Scored, short_floats
from onnxruntime_ep_amx.jobs.rows import Notices, Row
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values

_FORMULA = re.compile(r"\s*(=|[-+@]\s*\S)")
_NUMBER = re.compile(r"\s*[-+]([.,]?\d[\d.,:]*(e[-+]?\d+)?%?|inf|infinity)\s*", re.IGNORECASE)
_LINE_BREAK = re.compile(r"\r\n?|\n")
_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class Lines:
    """`kept` has the key and the name of each column of the input.

    With `quotes_empty`, an empty text in a delimited file is `""`, unlike a missing one.
    """

    def __init__(
        self,
        format: Format,
        kept: Mapping[str, str],
        results: Sequence[Column],
        text_key: str | None,
        *,
        quotes_empty: bool = True,
    ) -> None:
        self._format, self._kept, self._results = format, kept, results
        self._text_key, self._separator = text_key, "," if format is Format.CSV else "\t"
        self._needs_quotes = re.compile(f'[{self._separator}"\r\n]' + r"|\A\Z" * quotes_empty)
        self._names = [column.name for column in results]
        self._notices = Notices()

    def header(self) -> bytes:
        names = [name or None for name in (*self._kept.values(), *self._names)]
        return _utf8(self._delimited([names])) if self._format.is_delimited else b""

    def render(self, scored: Scored) -> bytes:
        is_json = self._format is Format.JSONL
        if not is_json:
            scored = with_written_offsets(scored, self._results, self._text_key, _guard)
        columns = [
            _spelled_cells(column.kind, values, is_json)
            for column, values in zip(self._results, scored.values, strict=True)
        ]
        computed = zip(*columns, strict=True)
        missing = ["null" if is_json else None] * len(columns)
        results = (next(computed) if has_text else missing for has_text in scored.has_text)
        rows = zip(scored.rows, results, strict=True)
        if is_json:
            return _utf8(self._objects(rows))
        return _utf8(self._delimited([*self._cells(row), *result] for row, result in rows))

    def _objects(self, rows: Iterable[tuple[Row, Sequence[Any]]]) -> Iterator[str]:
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
        return map(as_text, map(row.cells.get, self._kept))

    def _delimited(self, rows: Iterable[Sequence[str | None]]) -> Iterator[str]:
        """Python's writer cannot tell an empty text from None before version 3.12."""
        return (self._separator.join(map(self._field, row)) + "\n" for row in rows)

    def _field(self, cell: str | None) -> str:
        if cell is None:
            return ""
        if guard := _guard(cell):
            self._notices.give(
                "formula",
                "Cells that a spreadsheet would open as formulas get an apostrophe in front. "
                "The other formats keep them as they are",
            )
            cell = guard + cell
        return '"' + cell.replace('"', '""') + '"' if self._needs_quotes.search(cell) else cell


def _guard(cell: str) -> str:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    return "'" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else ""


def _utf8(lines: Iterable[str]) -> bytes:
    """Half an emoji has no UTF-8, and is written as JSON spells it."""
    return "".join(lines).encode(errors="backslashreplace")


def _spelled_cells(kind: Kind, values: Values, is_json: bool) -> Sequence[str | None]:
    if isinstance(values, np.ndarray):
        return _spelled(kind, values, is_json)
    present = [value for value in values if value is not None]
    spelled, missing = (
        iter(present and _spelled(kind, present, is_json)),
        "null" if is_json else None,
    )
    return [missing if value is None else next(spelled) for value in values]


def _spelled(kind: Kind, values: Values, is_json: bool) -> list[str]:
    if kind is Kind.VECTOR:
        return _spelled_vectors(np.asarray(values))
    if kind is Kind.VECTORS:
        return [f"[{', '.join(_spelled_vectors(cell))}]" for cell in values]
    if kind is Kind.SCORES:
        return [_spelled_vectors(cell[None])[0] for cell in values]
    if kind is Kind.INTEGERS:
        return [_to_json(cell.tolist()) for cell in values]
    if kind is Kind.SCORE:
        return list(map(as_json if is_json else str, short_floats(np.asarray(values, np.float32))))
    if kind is Kind.FLAG:
        return ["true" if value else "false" for value in values]
    is_text = kind in (Kind.TEXT, Kind.REDACTED)
    return list(values if is_text and not is_json else map(_result_json, values))


def _result_json(value: Any) -> str:
    try:
        return _to_json(value)
    except ValueError:  # A score that is not finite.
        return as_json(value)


def _spelled_vectors(vectors: Any) -> list[str]:
    """Arrow finds a float32's shortest spelling several times faster than NumPy does."""
    import pyarrow as pa
    import pyarrow.compute as pc

    from onnxruntime_ep_amx.jobs.result_batches import vector_array

    if not np.isfinite(vectors).all():  # Arrow's words for these are not JSON.
        return [_result_json(short_floats(vector)) for vector in vectors]
    numbers = vector_array(vectors).cast(pa.list_(pa.string()))
    return [f"[{joined}]" for joined in pc.binary_join(numbers, ", ").to_pylist()]
