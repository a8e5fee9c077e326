"""An Excel workbook of the input's columns and a finished job's results, through openpyxl."""

import math
import re
import sys
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.xml.constants import MAX_ROW

from onnxruntime_ep_amx.jobs.arrow_cells import cells_of
from onnxruntime_ep_amx.jobs.cells import ErrorValue, PaddedNumber, as_text
from onnxruntime_ep_amx.jobs.output_rows import OutputRows
from onnxruntime_ep_amx.jobs.reading import MAX_COLUMNS, Table
from onnxruntime_ep_amx.jobs.result_batches import Batches, joining, read_batches
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.tasks.base.columns import Column, unique

MAX_CELL_CHARACTERS = 32_767
MAX_DIMENSIONS = 2048  # Each takes some 13 characters of a cell.
_MOST_DIGITS = 15  # Excel shows zeros after these.
_FIRST_DAY = date(1900, 3, 1)  # Before it, Excel's calendar is wrong or has no days.
_LONGEST = timedelta(days=100_000)
_ROWS_AT_ONCE = 256
_OTHER_FORMATS = "write CSV, JSON Lines or Parquet"
_NOT_XML = "\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff"
# These are escaped as in `_x001F_`, and so is an underscore that would seem to start an escape.
_TO_ESCAPE = re.compile(f"[{_NOT_XML}]|_(?=x[0-9A-Fa-f]{{4}}[_{_NOT_XML}])")


class WorkbookOutput(Batches):
    def __init__(self, table: Table, results: Sequence[Column], rows: OutputRows) -> None:
        """Refuses what a sheet cannot hold."""
        super().__init__(results)
        self._table, self._kept, self._row_column = table, rows.kept, rows.row_column
        for column in results:
            if column.width > MAX_DIMENSIONS:
                raise AmxError(
                    f"A cell of the column {column.name!r} holds at most {MAX_DIMENSIONS:,} "
                    f"dimensions in Excel, not {column.width:,}: add --dimensions, or "
                    f"{_OTHER_FORMATS}"
                )
        _check_size((table.length or 0) + 1, MAX_ROW, "rows")
        _check_size(len(rows.kept) + len(results), MAX_COLUMNS, "columns")
        for key, name in rows.kept.items():
            _check_length(name, key[:100], "the header")
        for row in table.rows():
            for key, cell in row.cells.items():
                if key in rows.kept:
                    _check_length(as_text(cell) or "", key, row.place)

    def join(self, results: Path, output: Path) -> None:
        _check_size(sum(map(len, read_batches(results))) + 1, MAX_ROW, "rows")
        spans = self._spans(results)
        added = [
            it.name for it, span in zip(self._results, spans, strict=True) for _ in range(span)
        ]
        keys = self._kept
        workbook = Workbook(write_only=True)
        sheet = workbook.create_sheet("Sheet1")
        names = [*keys.values(), *unique([*keys, *added])[len(keys) :]]
        sheet.append([_cell(sheet, name) for name in names])
        rows = self._table.rows()
        with joining(results, self._row_column) as stored:
            while some := list(islice(rows, _ROWS_AT_ONCE)):
                indices, taken = stored.take(len(some))
                columns = (cells_of(it.chunk(0)) for it in taken.columns)
                for row, *values in zip((some[at] for at in indices), *columns, strict=True):
                    cells = [
                        _cell(sheet, row.cells.get(k), row.number_formats.get(k)) for k in keys
                    ]
                    for value, span in zip(values, spans, strict=True):
                        parts = _parts(value)
                        cells += [_cell(sheet, part) for part in parts] + [None] * (
                            span - len(parts)
                        )
                    sheet.append(cells)
        workbook.save(output)

    def _spans(self, results: Path) -> list[int]:
        """How many cells each result needs. Nobody can know a text's entities beforehand."""
        spans = [1] * len(self._results)
        for batch in read_batches(results):
            for index, column in enumerate(batch.columns):
                spans[index] = max([spans[index], *map(len, map(_parts, cells_of(column)))])
        for result, span in zip(self._results, spans, strict=True):
            if span > 1:
                log.warning(f"{result.name!r} is too long for a cell, and takes {span} columns")
        return spans


def _parts(result: Any) -> list[Any]:
    """A list or a text that is too long for one cell, as several."""
    if isinstance(result, list | str) and len(result) > 1 and not _fits(as_text(result) or ""):
        half = len(result) // 2
        return _parts(result[:half]) + _parts(result[half:])
    return [result]


def _fits(text: str) -> bool:
    """Excel counts units of UTF-16, and openpyxl would cut a text that its escapes lengthen."""
    return len(_escaped(text).encode("utf-16-le")) // 2 <= MAX_CELL_CHARACTERS


def _check_size(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise AmxError(f"A sheet has {limit:,} {unit}, not {count:,}: {_OTHER_FORMATS}")


def _check_length(text: str, key: str, place: str) -> None:
    if not _fits(text):
        raise AmxError(
            f"The column {key!r} in {place} is longer than the {MAX_CELL_CHARACTERS:,} characters "
            f"that Excel holds in a cell: {_OTHER_FORMATS}"
        )


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _cell(sheet: Any, value: Any, number_format: str | None = None) -> Any:
    """What Excel would change is written as text."""
    if value is None:
        return None
    cell, text = WriteOnlyCell(sheet), as_text(value) or ""
    if _is_number(value) or isinstance(value, PaddedNumber):
        cell.value, cell.data_type = text, "n"  # openpyxl would round a float to 16 digits.
    elif isinstance(value, bool | ErrorValue) or _is_moment(value):
        cell.value = value
    else:
        cell.value, cell.data_type = _escaped(text), "s"  # Never a formula.
    if number_format:
        cell.number_format = number_format
    return cell


def _is_number(value: Any) -> bool:
    if type(value) is float:
        return value == 0 or sys.float_info.min <= abs(value) < math.inf
    if type(value) not in (int, Decimal):
        return False
    exact = Decimal(value)
    digits = "".join(map(str, exact.as_tuple().digits)).rstrip("0")
    return len(digits) <= _MOST_DIGITS and -300 < exact.adjusted() < _MOST_DIGITS


def _is_moment(value: Any) -> bool:
    """Excel keeps milliseconds."""
    if isinstance(value, timedelta):
        return timedelta() <= value < _LONGEST and not value.microseconds % 1000
    if isinstance(value, datetime | time) and (value.microsecond % 1000 or value.tzinfo):
        return False
    is_day = isinstance(value, date) and value.toordinal() >= _FIRST_DAY.toordinal()
    return is_day or isinstance(value, time)
