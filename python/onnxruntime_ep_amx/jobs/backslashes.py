"""Delimited files that spell a quotation mark with a backslash, as Spark and R write them."""

import re
from collections.abc import Iterable

from onnxruntime_ep_amx.jobs.header import Header

SPARK_PART = re.compile(r"part-\d+-[0-9a-f-]{36}.*[-.]c\d{3}\.[^/]*$")
_DOUBLED_MARK = re.compile(r'[^\\,;\t| "]""|(?<!\\)""[^,;\t| \r\n]')


def doubles_marks(lines: Iterable[str]) -> bool:
    """Whether a mark within a cell is `""`, as it is only where no backslash escapes it."""
    return any('""' in line and _DOUBLED_MARK.search(line) for line in lines)


class BackslashQuoting:
    """Spark doubles a backslash within quotation marks, and nowhere else. R never does."""

    def __init__(self, header: Header) -> None:
        escape = r'\\"' if header.has_row_names else r'\\["\\]'
        self._escape = re.compile(escape)
        opening = ' *"' if header.spaced else '"'
        other = rf"[^{re.escape(header.separator)}\r\n]"
        self._cell = re.compile(rf'({opening}(?:{escape}|""|[^"])*+)("?{other}*)|{other}+')
        self._is_inside = False  # Whether a quoted cell goes on from the line before.

    def as_standard(self, line: str) -> str:
        """Takes a file's lines in turn."""
        opening = '"' * self._is_inside
        return self._cell.sub(self._respelled, opening + line).removeprefix(opening)

    def _respelled(self, cell: re.Match[str]) -> str:
        if cell[1]:
            self._is_inside = not cell[2]
            return self._escape.sub(lambda it: '""' if it[0][1] == '"' else "\\", cell[1]) + cell[2]
        if '\\"' in cell[0]:  # Python's csv module escapes a mark without quoting its cell.
            return '"' + cell[0].replace('\\"', '"').replace('"', '""') + '"'
        return cell[0]
