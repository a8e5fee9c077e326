"""Where a delimited file's header is, and what separates its cells.

Both follow from the name of a column that the user asked for. A sniffer does not know that name,
and takes a short header or ragged first rows for a title, which it drops without a word.
"""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

_SEPARATORS = ",;\t|"
# A file with one column has no separator, and the commas in its texts are text.
_NO_SEPARATOR = "\x1f"


class Header(NamedTuple):
    names: list[str]
    separator: str
    start: int  # The number of lines above it.
    end: int
    spaced: bool  # Whether a space follows each separator, as when a file is typed.

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def plain_name(name: str) -> str:
    """A column's name without the case and spacing that users do not mean."""
    return " ".join(name.split()).casefold()


def find_header(lines: Sequence[str], column: str) -> Header | None:
    """The first row that can be a header and names `column`, or else the likeliest header."""
    rows = [row for separator in _SEPARATORS for row in _possible_headers(lines, separator)]
    naming = [row for row in rows if plain_name(column) in map(plain_name, row.names)]
    # A lone cell, even one with that name, is more likely a title than a header.
    header = min(naming or rows, key=lambda row: (row.width < 2, row.start), default=None)
    if header and len(header.names) == 1:
        return header._replace(separator=_NO_SEPARATOR)
    return header


def _possible_headers(lines: Sequence[str], separator: str) -> Iterator[Header]:
    """The rows under nothing but a title, which is narrower, one cell wide or set apart."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = widest_above = 0
    with suppress(csv.Error):  # A cell too long to be a name: the header is not below it.
        for cells in reader:
            spaced = 0 < lines[start].count(f"{separator} ") == len(cells) - 1
            row = Header(cells, separator, start, reader.line_num, spaced)
            if row.width and (widest_above <= 1 or widest_above < row.width):
                yield row
            start, widest_above = row.end, max(widest_above, row.width) if row.width else 0
