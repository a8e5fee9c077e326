"""Rows and their results as lines of CSV, TSV or JSON."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.scoring import Scored

_FORMULA = re.compile(r"\s*(=|[-+@]\s*\S)")
_NUMBER = re.compile(r"\s*[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*")


def render_header(format: Format, names: Sequence[str]) -> str:
    return _delimited(format, [names]) if format in (Format.CSV, Format.TSV) else ""


def render_rows(format: Format, result_names: Sequence[str], scored: Scored) -> str:
    """For JSON Lines a row's one cell is its object. For Parquet it has none: see writing.py."""
    missing = (None,) * len(result_names)
    rows = [
        (row.cells, result or missing)
        for row, result in zip(scored.rows, scored.results, strict=True)
    ]
    if format in (Format.CSV, Format.TSV):
        return _delimited(format, ([*cells, *result] for cells, result in rows))
    return "".join(
        _extended(next(iter(cells), None) or "{}", dict(zip(result_names, result, strict=True)))
        for cells, result in rows
    )


def _extended(kept: str, added: dict[str, Any]) -> str:
    """Joins two objects as text, so that the input's numbers keep their spelling."""
    members = kept.strip()[1:-1].strip().replace("\n", " ")
    added_members = json.dumps(added, ensure_ascii=False)[1:-1]
    return "{" + ", ".join(filter(None, [members, added_members])) + "}\n"


def _delimited(format: Format, rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="," if format is Format.CSV else "\t", lineterminator="\n")
    writer.writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet shows a cell that starts with an apostrophe as text."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
