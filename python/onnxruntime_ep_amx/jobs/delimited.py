"""CSV and TSV through Python's strict reader, which never lets a quotation mark swallow rows.

People type `"Best" film ever`, so there is one rule beyond RFC 4180: a cell is quoted only if its
closing mark also ends it. Any other cell stays as typed. Where a stray mark may have merged or
split rows, the file is refused, unless the user has said what its marks mean.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import zip_longest

from onnxruntime_ep_amx.jobs.backslashes import BackslashQuoting
from onnxruntime_ep_amx.jobs.formats import Quoting
from onnxruntime_ep_amx.jobs.header import Header
from onnxruntime_ep_amx.jobs.rows import (
    MAX_ROW_CHARACTERS,
    BadLine,
    Notices,
    Record,
    too_long,
)
from onnxruntime_ep_amx.tasks.base.columns import unique

csv.field_size_limit(2 * MAX_ROW_CHARACTERS)  # Rows are measured before they reach the reader.

_AS_TEXT = "--quoting none if the file's quotation marks are plain text"
_EITHER = f"Add {_AS_TEXT}, or --quoting standard if they enclose cells"


class DelimitedReader:
    """`lines` start at the header. Only `""` is an empty text: an empty cell is None."""

    def __init__(
        self, lines: Iterator[str], header: Header, quoting: Quoting | None, notices: Notices
    ) -> None:
        self._lines, self._header, self._notices = lines, header, notices
        self._quoting, self._is_told = quoting or Quoting.STANDARD, quoting is not None
        self.is_standard = self._quoting is Quoting.STANDARD and not header.has_row_names
        self._width = len(header.names)
        self._backslashes = BackslashQuoting(header)
        self._line = header.start + 1  # Where the current row starts.
        self._taken: list[str] = []  # Its lines.
        self._returned: deque[str] = deque()  # Lines to read again.
        self._ran_out = False
        # The lines of the latest row that had a quoted cell, that had too few cells, and whose
        # quoted cell ended just where another would begin.
        self._quoted_at = self._short_at = self._swallowing_at = 0
        self._unclosed = range(0)  # Lines that are rows only if the mark on the first is text.
        # The first lines that may be one row or several, and whether a cell elsewhere is quoted.
        self._doubted, self._surely_quotes = "", False

        self._quoted = r'"(?:[^"]++|"")*+"'
        self._plain = rf"[^{re.escape(header.separator)}\r\n]*+"
        self._separator = re.escape(header.separator) + (" *+" if header.spaced else "")
        self._opening = re.compile(f'(?:^|{self._separator})"')
        self._reader = self._new_reader()
        self.names = [""] * header.has_row_names + [name or "" for name in self._read() or []]
        self.quotes_all = all(f'"{name}"' in "".join(self._taken) for name in self.names)
        self._width = len(self.names)

    def __iter__(self) -> Iterator[Record]:
        keys = unique(self.names)
        while True:
            line = self._line
            if (cells := self._read()) is None:
                if self._doubted and not self._surely_quotes:
                    raise _one_or_several(self._doubted)
                if self._doubted:
                    self._notices.give("merged", f"{self._doubted} are one row, as they are quoted")
                return
            is_empty_text = self._width == 1 and cells == [""]
            if is_empty_text or "".join(filter(None, cells)).strip():
                size = sum(map(len, self._taken))
                yield Record(line, dict(zip_longest(keys, cells[: self._width])), size)
            elif cells:
                self._notices.give("empty", f"empty rows are left out, the first on line {line}")

    def _new_reader(self) -> Iterator[list[str]]:
        return csv.reader(
            self._feed(),
            strict=True,
            delimiter=self._header.separator,
            skipinitialspace=self._header.spaced,
            quoting=csv.QUOTE_NONE if self._quoting is Quoting.NONE else csv.QUOTE_MINIMAL,
        )

    def _feed(self) -> Iterator[str]:
        size = 0
        while line := self._returned.popleft() if self._returned else next(self._lines, ""):
            size = len(line) + (size if self._taken else 0)
            if size > MAX_ROW_CHARACTERS:
                raise self._never_closed(self._line) if self._taken else too_long(self._line)
            if self._quoting is Quoting.BACKSLASH:
                line = self._backslashes.as_standard(line)
            self._taken.append(line)
            yield line
        self._ran_out = True

    def _read(self) -> list[str | None] | None:
        for respelled in range(self._width + 2):
            self._taken = []
            try:
                cells = next(self._reader, None)
            except csv.Error:
                self._respell(is_too_wide=False)
                continue
            if cells is None:
                return None
            is_header = self._line == self._header.start + 1
            if is_header or len(cells) <= self._width or not "".join(cells[self._width :]).strip():
                return self._accept(cells, bool(respelled))
            self._respell(is_too_wide=True)
        raise self._too_wide()

    def _respell(self, is_too_wide: bool) -> None:
        """Gives the row back to the reader, with its first odd cell as the standard spells it."""
        row = "".join(self._taken)
        regular = rf'(?:(?:{self._quoted}|(?! *"){self._plain}){self._separator})*+'
        before, rest = re.split(f"^({regular})", row, maxsplit=1)[1:]
        line = self._line + len(re.findall(r"\r\n?|\n", before))
        padded = re.match(rf" *({self._quoted}) *(?={self._separator}|[\r\n]|\Z)", rest)
        if padded and padded[0] != padded[1] and self._quoting is Quoting.STANDARD:
            row = before + padded[1] + rest[padded.end() :]
        elif is_too_wide:
            raise self._too_wide()
        elif self._ran_out or self._quoting is Quoting.BACKSLASH:
            raise self._never_closed(line)
        elif '\\"' in rest and not self._is_told:
            if not (self._header.has_row_names or re.search(r'\\"[^"]', rest)):
                raise self._never_closed(line)
            self._quoting = Quoting.BACKSLASH
            self._notices.give("backslash", f'from line {line}, \\" is read as a quotation mark')
        else:
            row = before + self._with_mark_as_text(rest, line)
        self.is_standard = False
        self._returned.extendleft(reversed(io.StringIO(row, newline="").readlines()))
        self._reader = self._new_reader()

    def _with_mark_as_text(self, rest: str, line: int) -> str:
        if (end := self._line + len(self._taken)) > line + 1:
            self._unclosed = range(line, end)
        if self._header.separator == "\t" and not self._is_told:
            # A program that writes TSV quotes wherever that is needed, or else never.
            if self._quoted_at:
                raise BadLine(
                    f"line {self._quoted_at} has a quoted cell, and line {line} a quotation mark "
                    f"that encloses none. {_EITHER}"
                )
            self._quoting = Quoting.NONE
            return rest
        if self._unclosed:
            self._notices.give(
                "stray", f"the unclosed quotation mark on line {line} is kept as text"
            )
        return re.sub(f"^{self._plain}", lambda cell: '"' + cell[0].replace('"', '""') + '"', rest)

    def _accept(self, cells: list[str], was_respelled: bool) -> list[str | None]:
        row = "".join(self._taken)
        if len(cells) < self._width and row.strip():
            if self._line in self._unclosed:
                raise self._never_closed(self._unclosed.start)
            self._short_at = self._line
            self._notices.give("short", f"line {self._line} has fewer cells than the header")
        if '"' in row and not self._is_told and self._quoting is not Quoting.BACKSLASH:
            self._check_marks(row, cells, was_respelled)
        self._line += len(self._taken)
        if '""' not in row or "" not in cells:
            return [cell or None for cell in cells]
        spelled = rf"{self._separator}({self._quoted}|{self._plain})"
        spellings = iter(re.findall(spelled, self._header.separator + row))
        return [cell if next(spellings, cell) else cell or None for cell in cells]

    def _check_marks(self, row: str, cells: list[str], was_respelled: bool) -> None:
        """Two stray marks, or one beside real ones, can spell a valid file with other rows."""
        separator, line, is_doubted = self._header.separator, self._line, False
        if len(self._taken) > 1:
            spanning = (cell for cell in cells if "\n" in cell or "\r" in cell)
            if any(cell.rstrip('"')[-1] in separator + "\r\n" for cell in spanning):
                self._swallowing_at = line
            could_be_rows = {it.count(separator) + 1 for it in self._taken} == {self._width} != {1}
            is_doubted = could_be_rows and self._weigh_rows(cells)
        closes_nothing = row.count('"') % 2 and any(cell.endswith('"') for cell in cells)
        if (closes_nothing or was_respelled) and self._swallowing_at:
            raise self._stray(self._swallowing_at)
        if closes_nothing and self._quoted_at:
            if self._short_at >= self._quoted_at:
                raise self._stray(self._quoted_at)
            if self._quoting is Quoting.STANDARD:
                self._notices.give(
                    "stray", f"the lone quotation mark on line {line} is kept as text"
                )
        if self._opening.search(row):
            self._quoted_at = line
            self._surely_quotes |= not is_doubted

    def _weigh_rows(self, cells: list[str]) -> bool:
        """For a row whose lines could each be one. True if the rest of the file must tell."""
        separator, line = self._header.separator, self._line
        span = f"lines {line} to {line + len(self._taken) - 1}"
        text = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
        is_escaped, is_prose = '"' in text, f"{separator} " in text and not self._header.spaced
        numbered = [each.partition(separator)[0].isdecimal() for each in self._taken]
        if separator == "\t" or (all(numbered) and not is_escaped):
            raise _one_or_several(span)
        if is_escaped or is_prose or numbered[0] or text != text.strip():
            return False
        self._doubted = self._doubted or span
        return True

    def _stray(self, opened: int) -> BadLine:
        return BadLine(
            f"the quotation marks from line {opened} to line {self._line} do not pair up, so rows "
            f"may be merged or split there. {_EITHER}"
        )

    def _never_closed(self, line: int) -> BadLine:
        return BadLine(
            f"the quoted cell on line {line} is not closed, so the file may be cut short or "
            f'damaged. Add {_AS_TEXT}, or --quoting backslash if it spells one as \\"'
        )

    def _too_wide(self) -> BadLine:
        return BadLine(
            f"line {self._line} has more cells than the header's {self._width}: put a text that "
            f"holds {self._header.separator!r} in quotation marks, or name a column of row names"
        )


def _one_or_several(span: str) -> BadLine:
    return BadLine(f"{span} could be one row or several. {_EITHER}")
