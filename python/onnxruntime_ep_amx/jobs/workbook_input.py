"""One sheet of an Excel workbook, through openpyxl."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice
from typing import IO, Any, NamedTuple

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import MAX_ROW, SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from onnxruntime_ep_amx.jobs.cells import ErrorValue, PaddedNumber, as_text
from onnxruntime_ep_amx.jobs.header import HEAD_LINES, find_header, plain_name
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.rows import BadLine, Notices, Record
from onnxruntime_ep_amx.tasks.base.columns import unique

MAX_UNPACKED_BYTES = 512 << 20


class _Cell(NamedTuple):
    value: Any
    format: str


_Rows = dict[int, dict[int, _Cell]]  # The cells that are not empty, by row and column from 1.


class SheetReader:
    """Holds the whole sheet, as a workbook's texts are stored apart from its rows."""

    def __init__(self, file: IO[bytes], spec: InputSpec, notices: Notices) -> None:
        _check_size(file)
        with _as_bad_file():
            sheet = _choose_sheet(_Workbook.sheets(file), spec, notices)
            rows, unsaved = _read(sheet)
            if unsaved:
                _add_formulas(
                    _Workbook.sheets(file, formulas=True)[sheet.title], rows, unsaved, notices
                )
        header_row = _header_row(rows, spec)
        if min(rows) < header_row and not spec.header_line:
            notices.give(
                "title",
                f"the header is in row {header_row}, and the rows above it are left out; "
                "--header-line names another",
            )
        header = rows[header_row]
        self._rows = {number: row for number, row in rows.items() if number > header_row}
        columns = sorted(set(header).union(*self._rows.values()))
        self.names = [as_text(header[it].value) or "" if it in header else "" for it in columns]
        self._keys = dict(zip(columns, unique(self.names), strict=True))
        self._header_row, self._notices = header_row, notices

    def __iter__(self) -> Iterator[Record]:
        last = self._header_row
        for number, row in sorted(self._rows.items()):
            if number > last + 1:
                self._notices.give("empty", f"empty rows are left out, the first is {last + 1}")
            last = number
            cells = dict.fromkeys(self._keys.values())
            cells |= {self._keys[column]: cell.value for column, cell in row.items()}
            size = sum(len(cell) if isinstance(cell, str) else 8 for cell in cells.values())
            formats = {self._keys[column]: cell.format for column, cell in row.items()}
            yield Record(number, cells, size, number_formats=formats)


class _Workbook(ExcelReader):
    @classmethod
    def sheets(cls, file: IO[bytes], *, formulas: bool = False) -> dict[str, Any]:
        reader = cls(file, read_only=True, data_only=not formulas, keep_links=False)
        reader.read()
        for sheet in reader.wb.worksheets:
            sheet.reset_dimensions()  # Some programs state too small a size.
        return {sheet.title: sheet for sheet in reader.wb.worksheets}

    def read_strings(self) -> None:
        """As stored. openpyxl deletes `x005F_`, after which escapes cannot be told from text."""
        if part := self.package.find(SHARED_STRINGS):  # type: ignore[no-untyped-call]
            with self.archive.open(part.PartName[1:]) as stored:
                for _, node in iterparse(stored):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        text = Text.from_tree(node)
                        self.shared_strings.append(text.content if text else "")
                        node.clear()


def _check_size(file: IO[bytes]) -> None:
    """zipfile unpacks no more of a member than the size that is stated for it."""
    try:
        with zipfile.ZipFile(file) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        raise BadLine("it is not a whole .xlsx workbook, or it has a password") from None
    if size > MAX_UNPACKED_BYTES:
        raise BadLine(
            f"it unpacks to {size >> 20:,} MiB, and a workbook's limit is "
            f"{MAX_UNPACKED_BYTES >> 20} MiB: save it as CSV"
        )


@contextmanager
def _as_bad_file() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"):  # Of styles and the like, which are not read.
        warnings.filterwarnings("error", "Cell .* is marked as a date")  # It would be dropped.
        try:
            yield
        except BadLine:
            raise
        except UserWarning as warning:
            raise BadLine(f"{str(warning).partition('. ')[0]}: give it another format") from None
        except Exception as error:  # openpyxl's errors share no narrower base.
            raise BadLine(f"the workbook is damaged: {error.__cause__ or error}") from error


def _choose_sheet(sheets: dict[str, Any], spec: InputSpec, notices: Notices) -> Any:
    listed, column = ", ".join(map(repr, sheets)), spec.columns[-1]
    if spec.sheet is not None:
        for title, sheet in sheets.items():
            if plain_name(title) == plain_name(spec.sheet):
                return sheets.get(spec.sheet, sheet)
        raise BadLine(f"it has no sheet {spec.sheet!r}, only {listed}")
    heads = {
        title: head
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible" and (head := _read(sheet, _head_rows(spec))[0])
    }
    if len(heads) > 1:
        heads = {title: head for title, head in heads.items() if _has(head, spec)}
    if len(heads) != 1:
        having = f"the sheets {', '.join(map(repr, heads))} each have" if heads else "no sheet has"
        raise BadLine(f"{having} a column {column!r}: choose one of {listed} with --sheet")
    (title,) = heads
    if len(sheets) > 1:
        notices.give("sheet", f"only the sheet {title!r} is read; --sheet names another")
    return sheets[title]


def _head_rows(spec: InputSpec) -> int:
    return spec.header_line or HEAD_LINES


def _has(rows: _Rows, spec: InputSpec) -> bool:
    try:
        header = rows[_header_row(rows, spec)]
    except BadLine:  # Which row is its header matters only if it is the one to be read.
        header = dict(enumerate(cell for row in rows.values() for cell in row.values()))
    return plain_name(spec.columns[-1]) in (plain_name(str(it.value)) for it in header.values())


def _header_row(rows: _Rows, spec: InputSpec) -> int:
    """By the rules for a delimited file."""
    lines = []
    for number in range(1, _head_rows(spec) + 1):
        names = (" ".join(str(cell.value).split()) for cell in rows.get(number, {}).values())
        lines.append("\t".join('"' + name.replace('"', '""') + '"' for name in names) + "\n")
    return find_header(lines, spec.columns[-1], spec.header_line, "\t").start + 1


def _read(sheet: Any, limit: int | None = None) -> tuple[_Rows, set[tuple[int, int]]]:
    """Also the places of cells that have no value, and so may be formulas never computed."""
    rows: _Rows = {}
    unsaved = set()
    for number, cells in enumerate(islice(sheet.iter_rows(), limit), 1):
        if number > MAX_ROW:
            raise BadLine(f"a sheet has at most {MAX_ROW:,} rows, and {sheet.title!r} has more")
        for cell in cells:
            if cell.value not in (None, ""):
                rows.setdefault(number, {})[cell.column] = _Cell(_value(cell), cell.number_format)
            elif cell is not EMPTY_CELL and cell.data_type == "n":
                unsaved.add((number, cell.column))
    return rows, unsaved


def _add_formulas(sheet: Any, rows: _Rows, places: set[tuple[int, int]], notices: Notices) -> None:
    """pandas saves the text `=1+1` as a formula without a value."""
    for cell in (cell for cells in sheet.iter_rows() for cell in cells if cell.data_type == "f"):
        if (cell.row, cell.column) in places:
            formula = unescape(getattr(cell.value, "text", None) or str(cell.value))
            rows.setdefault(cell.row, {})[cell.column] = _Cell(formula, cell.number_format)
            notices.give(
                "unsaved",
                f"formulas that were saved without a value are read as text, the first in "
                f"{cell.coordinate}. Excel computes them when it saves the workbook",
            )


def _value(cell: Any) -> Any:
    value, format = cell.value, cell.number_format
    if isinstance(value, str):
        return ErrorValue(value) if cell.data_type == "e" else _unescaped(value)
    if (
        isinstance(value, datetime)
        and value.time() == time()
        and is_datetime(format.lower()) == "date"
    ):
        return value.date()
    if type(value) is int and value >= 0 and re.fullmatch("00+", format):
        return PaddedNumber(str(value).zfill(len(format)))
    return value


def _unescaped(text: str) -> str:
    """An escape stands for a unit of UTF-16, so two may be one character."""
    if "_x" not in text:
        return text
    return unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
