"""R's `write.table` starts each row with its name, and gives that column no place in the header.

A stray separator in every row looks the same, so it takes more than the count of cells to tell.
"""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product

from onnxruntime_ep_amx.jobs.header import SEPARATORS, Header, plain_name

_NAME = r'"(?:[^"\\]|\\.)*"'
_ESCAPES = None, "\\"
_ROWS_THAT_TELL = 3


def with_row_names(header: Header, lines: Sequence[str], column: str) -> Header:
    """`header`, with a first name that is empty if the rows under it in `lines` have names."""
    spelled, below = "".join(lines[header.start : header.end]).strip(), lines[header.end :]
    is_lone, is_first = len(header.names) == 1, plain_name(header.names[0]) == plain_name(column)
    for separator, escape in product(SEPARATORS + " " if is_lone else header.separator, _ESCAPES):
        rows = _rows(below, separator, escape)
        names = {row[0] for row in rows}
        if len(names) < len(rows) or {len(row) for row in rows} != {len(header.names) + 1}:
            continue
        quoted_names = f"{_NAME}({re.escape(separator)}{_NAME})*"
        is_quoted = re.fullmatch(quoted_names, spelled) and below[0].startswith('"')
        is_numbered = separator != " " and _are_numbered(rows)
        is_trailing = all(it.rstrip("\r\n").endswith(separator) for it in below if it.strip())
        signs = (
            is_quoted,
            separator == "\t" and not is_lone,
            is_numbered and len(rows) >= _ROWS_THAT_TELL and not is_first,
        )
        # Nobody scores row numbers, but `1,000 people` may be a text.
        would_score_numbers = is_first and is_numbered and not all(r[1][:1].isdigit() for r in rows)
        if would_score_numbers or (any(signs) and not is_trailing):
            return header._replace(separator=separator, has_row_names=True)
    return header


def _are_numbered(rows: list[list[str]]) -> bool:
    """Prose has a space after its commas, and R has none."""
    return all(row[0].isdecimal() and not any(cell.startswith(" ") for cell in row) for row in rows)


def _rows(lines: Sequence[str], separator: str, escape: str | None) -> list[list[str]]:
    """Up to the first that is cut short, or that is spelled in another way."""
    rows = []
    with suppress(csv.Error):
        for row in csv.reader(lines, delimiter=separator, escapechar=escape, strict=True):
            rows += [row] if row else []
    return rows
