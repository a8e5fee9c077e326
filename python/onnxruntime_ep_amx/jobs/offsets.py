"""Offsets that count in a text as an output spells it, which is not always as it was scored."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from onnxruntime_ep_amx.jobs.cells import HALF_CHARACTER, as_text, whole
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind

_LONGER_BY = len(whole("\ud800")) - 1


def with_written_offsets(
    scored: Scored,
    columns: Sequence[Column],
    key: str | None,
    prefix: Callable[[str], str] = lambda _: "",
) -> Scored:
    """For an output that has `prefix` before the cell under `key`, and escapes half characters."""
    if key is None:  # It lacks the text.
        return scored
    values = list(scored.values)
    for index, column in enumerate(columns):
        fields = [name for name, kind in column.fields if kind is Kind.OFFSET]
        if fields or column.kind is Kind.OFFSET:
            rows = compress(scored.rows, scored.has_text)
            texts = (as_text(row.cells[key]) or "" for row in rows)
            values[index] = [
                _moved(value, fields, text, len(prefix(text)))
                for value, text in zip(values[index], texts, strict=True)
            ]
    return scored._replace(values=values)


def _moved(value: Any, fields: list[str], text: str, shift: int) -> Any:
    """An offset, or records that have some under `fields`."""
    halves = [match.start() for match in HALF_CHARACTER.finditer(text)]

    def move(offset: int) -> int:
        return offset + shift + _LONGER_BY * bisect_left(halves, offset)

    if value is None:
        return None
    if not fields:
        return move(value)
    return [record | {name: move(record[name]) for name in fields} for record in value]
