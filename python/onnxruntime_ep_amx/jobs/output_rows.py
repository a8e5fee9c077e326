"""The rows that a job writes: which of the input's cells they keep, and how many each row gives."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress, count
from typing import Any

from onnxruntime_ep_amx.jobs.cells import as_json, as_text
from onnxruntime_ep_amx.jobs.objects import exact_cells
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, find_kind, replaces_text
from onnxruntime_ep_amx.terminal import printable


class OutputRows:
    """`columns` has the key and the name of each of the input's. `keep` has the user's choice."""

    def __init__(
        self,
        columns: Mapping[str, str],
        text_key: str,
        results: Sequence[Column],
        keep: Sequence[str] | None = None,
    ) -> None:
        self._text_key, self._keep = text_key, keep
        self._drops_text = replaces_text(results)
        self.kept = {key: name for key, name in columns.items() if self._keeps(key)}
        self.written_text_key = text_key if text_key in self.kept else None
        self.row_column = find_kind(results, Kind.ROW)
        # Columns that the user has named are wanted, whatever they hold.
        self._redacted = None if keep else find_kind(results, Kind.REDACTED)
        if self._redacted is not None and self.kept:
            names = ", ".join(map(repr, self.kept.values()))
            log.warning(printable(f"Copied without redaction: {names}. --keep names the columns"))

    def of(self, scored: Scored, done: int = 0) -> Scored:
        """With the output's rows for the input's. `done` of those came before."""
        if self._redacted is not None:
            rows = compress(scored.rows, scored.has_text)
            for row, redacted in zip(rows, scored.values[self._redacted], strict=True):
                self._refuse_copies(row, redacted)
        if self._keep or self._drops_text:
            scored = scored._replace(rows=[*map(self._respelled, scored.rows)])
        return scored if self.row_column is None else _repeated(scored, self.row_column, done)

    def _keeps(self, key: str) -> bool:
        if self._keep:
            return key in self._keep
        return not (self._drops_text and key == self._text_key)

    def _respelled(self, row: Row) -> Row:
        if row.json is None:
            return row
        cells = {key: cell for key, cell in exact_cells(row.json).items() if self._keeps(key)}
        return row._replace(cells=cells, json=as_json(cells))

    def _refuse_copies(self, row: Row, redacted: str) -> None:
        if redacted == row.texts[-1]:
            return
        text = _folded(str(row.texts[-1]))
        for key in filter(self._keeps, row.cells):
            if any(text in _folded(each) for each in _texts_in(row.cells[key])):
                raise AmxError(
                    f"The column {key!r} repeats the text that is redacted, in {row.place}: name "
                    "the columns to write with --keep"
                )


def _repeated(scored: Scored, column: int, done: int) -> Scored:
    """Each row as often as the column names it. A row with no text stands once."""
    inputs = scored.values[column]
    uses, numbers = Counter(inputs), [*compress(count(done + 1), scored.has_text)]
    repeats = {number: uses[index] for index, number in enumerate(numbers)}
    rows, has_text = list[Row](), list[bool]()
    for number, row in enumerate(scored.rows, done + 1):
        times = repeats.get(number, 0)
        rows += [row] * max(times, 1)
        has_text += [True] * times or [False]
    values = [*scored.values]
    values[column] = [numbers[index] for index in inputs]
    return scored._replace(rows=rows, has_text=has_text, values=values)


def _texts_in(cell: Any) -> list[str]:
    """At any depth."""
    texts, left = [], [cell]
    while left:
        item = left.pop()
        if isinstance(item, dict | list):
            left += item.values() if isinstance(item, dict) else item
        else:
            texts.append(
                item.decode(errors="replace") if isinstance(item, bytes) else as_text(item) or ""
            )
    return texts


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
