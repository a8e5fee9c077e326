"""An input file as DuckDB sees it."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import duckdb

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.header import plain_name
from onnxruntime_ep_amx.jobs.scoring import Row
from onnxruntime_ep_amx.messages import AmxError


@dataclass(frozen=True)
class Column:
    """A name, and the SQL for its cells: as text, and in their own type."""

    name: str
    text: str
    typed: str


@dataclass
class Table:
    database: duckdb.DuckDBPyConnection
    file: Path
    format: Format
    source: str  # The SQL that follows FROM.
    columns: list[Column]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def length(self) -> int:
        """Counting reads every cell, so that a damaged file is refused before any work is done."""
        cells = ", ".join(column.typed for column in self.columns)
        ((count, _),) = self._select(["count(*)", f"max(hash({cells}))"]).fetchall()
        return int(count)

    @property
    def row_as_json(self) -> str:
        if self.format is Format.JSONL:
            return "json"
        members = (f"{literal(column.name)}, {column.typed}" for column in self.columns)
        return f"json_object({', '.join(members)})"

    def find(self, name: str) -> Column:
        found = [column for column in self.columns if column.name == name] or [
            column for column in self.columns if plain_name(column.name) == plain_name(name)
        ]
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            present = ", ".join(map(repr, self.names))
            raise AmxError(f"The input has {problem} {name!r}. Its columns are {present}")
        return found[0]

    def rows(self, columns: Sequence[str], kept: Sequence[str], skip: int = 0) -> Iterator[Row]:
        """Streams the texts of `columns`, and the cells that `kept` selects, in order."""
        texts = [f"coalesce({self.find(name).text}, '')" for name in columns]
        rows = islice(iter(self._select([*texts, *kept]).fetchone, None), skip, None)
        return (Row(row[: len(texts)], row[len(texts) :]) for row in rows)

    def _select(self, expressions: Sequence[str]) -> duckdb.DuckDBPyConnection:
        return self.database.cursor().execute(f"SELECT {', '.join(expressions)} FROM {self.source}")

    def digest(self) -> str:
        with self.file.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def address(file: IO[Any]) -> Path:
    """A name for an open file, which DuckDB cannot take for a pattern or a URL."""
    return Path(f"/proc/self/fd/{file.fileno()}")


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
