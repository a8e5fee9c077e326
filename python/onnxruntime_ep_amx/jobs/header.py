"""Where a delimited file's header is, and what separates its cells.

Both follow from the name of a column that the user asked for. A sniffer does not know that name,
and takes a short header or ragged first rows for a title, which it drops without a word.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from onnxruntime_ep_amx.jobs.rows import BadLine

HEAD_LINES = 100  # How far down a header may be.
SEPARATORS = ",;\t|"
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # Only these are separated by spaces, by R.
# A file with one column has no separator, and its commas are text. No decoded text holds this one.
_NO_SEPARATOR = "\udc00"


class Header(NamedTuple):
    names: list[str]
    separator: str
    start: int  # The number of lines above it.
    end: int
    spaced: bool  # Whether a space follows each separator, as when a file is typed.
    has_row_names: bool = False  # Whether each row starts with a cell that it does not name.

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)

    def has(self, column: str) -> bool:
        return plain_name(column) in map(plain_name, self.names)


def plain_name(name: str) -> str:
    """A column's name without the case and spacing that users do not mean."""
    return " ".join(name.split()).casefold()


def find_header(
    lines: Sequence[str], column: str, line: int | None = None, separators: str = SEPARATORS
) -> Header:
    """The first row that can be a header and names `column`, or else the likeliest header."""
    rows = [
        row
        for separator in separators + " "
        for row in _possible_headers(lines, separator, (line or 1) - 1)
        if line in (None, row.start + 1)
        and (separator != " " or _QUOTED_NAMES.fullmatch(lines[row.start]))
    ]
    naming = [row for row in rows if row.has(column)]
    header = min(naming or rows, key=lambda row: (row.width < 2, row.start), default=None)
    if header is None:
        where = f"on line {line}" if line else f"in its first {HEAD_LINES} lines"
        raise BadLine(f"there is no header {where}")
    first = min(naming, key=lambda row: (row.start, -len(row.names)), default=header)
    if first.start < header.start and not _is_title(first, header, lines, column):
        header = first
    title = "".join(lines[: header.start])
    if (
        not line
        and title.count('"') % 2
        and plain_name(column) in plain_name(title.replace('"', ""))
    ):
        raise BadLine(
            f"a quotation mark is not closed above line {header.start + 1}, which may not be the "
            "header: mend that, or name the header's line with --header-line"
        )
    return header._replace(separator=_NO_SEPARATOR) if len(header.names) == 1 else header


def _is_title(lone: Header, wide: Header, lines: Sequence[str], column: str) -> bool:
    """Whether a lone `text` is the title of a wider table, or heads texts that mention "text"."""
    is_set_apart = not lines[wide.start - 1].strip(f"{SEPARATORS} \r\n")
    if (column in wide.names and column not in lone.names) or (is_set_apart and not wide.spaced):
        return True
    if wide.spaced or wide.start > lone.end:
        return False
    raise BadLine(
        f"line {lone.start + 1} or line {wide.start + 1} could be the header: say which, as in "
        f"--header-line {lone.start + 1}"
    )


def _possible_headers(lines: Sequence[str], separator: str, skip: int) -> Iterator[Header]:
    """The rows under nothing but a title, which is narrower, one cell wide or set apart."""
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=True)
    start, widest_above = skip, 0
    with suppress(csv.Error):  # A cell too long to be a name: the header is not below it.
        for cells in reader:
            spaced = 0 < lines[start].count(f"{separator} ") == len(cells) - 1
            row = Header(cells, separator, start, skip + reader.line_num, spaced)
            if row.width and (widest_above <= 1 or widest_above < row.width):
                yield row
            start, widest_above = row.end, max(widest_above, row.width) if row.width else 0
