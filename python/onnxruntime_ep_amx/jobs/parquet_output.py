"""Parquet cannot grow, so results collect as Arrow batches and join the input at the end."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from onnxruntime_ep_amx.jobs.json_types import Shape, arrow_type, fitted, whole, widened
from onnxruntime_ep_amx.jobs.results import Column, Kind, Scored
from onnxruntime_ep_amx.jobs.rows import MAX_ROW_CHARACTERS, Row, unique
from onnxruntime_ep_amx.messages import AmxError, RunError

if TYPE_CHECKING:
    from onnxruntime_ep_amx.jobs.reading import Table

_GROUP_ROWS = 2048  # What the writer holds in memory.
_TYPES = {
    Kind.LABEL: pa.string(),
    Kind.SCORE: pa.float32(),
    Kind.FLAG: pa.bool_(),
    Kind.OFFSET: pa.int64(),
    Kind.VECTOR: pa.list_(pa.float32()),
}


class Batches:
    def __init__(self, table: "Table", results: Sequence[Column]) -> None:
        self._table, self._results = table, results
        self._schema = pa.schema((column.name, _type(column)) for column in results)
        self._shapes: dict[str, Shape] = {}
        self._kept = self._unified_schema() if self._table.is_parquet else self._inferred_schema()

    def header(self) -> bytes:
        return bytes(self._schema.serialize())

    def render(self, scored: Scored) -> bytes:
        arrays = [
            vector_array(values) if column.kind is Kind.VECTOR else pa.array(values, field.type)
            for column, field, values in zip(
                self._results, self._schema, scored.values, strict=True
            )
        ]
        batch = pa.record_batch(arrays, self._schema)
        if not all(scored.has_text):
            has_text = np.array(scored.has_text)
            batch = batch.take(pa.array(has_text.cumsum() - 1, mask=~has_text))
        return bytes(batch.serialize())

    def join(self, results: Path, output: Path) -> None:
        names = [name or f"column{index}" for index, name in enumerate(self._kept.names)]
        schema = pa.schema([*map(pa.Field.with_name, self._kept, unique(names)), *self._schema])
        # A dictionary of a vector's floats costs much time, and is then thrown away.
        repetitive = [field.name for field in schema if not pa.types.is_nested(field.type)]
        with (
            results.open("rb") as stored,
            output.open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=repetitive) as writer,
        ):
            batches = iter(pa.ipc.open_stream(stored))
            held = self._schema.empty_table()
            for kept in self._parquet_groups() if self._table.is_parquet else self._text_groups():
                while len(held) < len(kept) and (batch := next(batches, None)) is not None:
                    held = pa.concat_tables([held, pa.table(batch)])
                if len(held) < len(kept):
                    raise RunError("The input grew while it was scored: add --resume")
                added, held = held[: len(kept)].combine_chunks(), held[len(kept) :]
                writer.write_table(pa.table([*kept.columns, *added.columns], schema=schema))
            if len(held) or next(batches, None) is not None:
                raise RunError("The input lost rows while it was scored")

    def _unified_schema(self) -> pa.Schema:
        schemas = [reader.schema for reader in self._table.parquet_readers()]
        try:
            unified = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise AmxError(f"The input's files cannot make one table: {error}") from error
        return pa.schema((field.name, field.type) for field in unified)

    def _inferred_schema(self) -> pa.Schema:
        table = self._table
        shapes = self._shapes = dict.fromkeys(table.columns, None if table.has_objects else "str")
        for row in table.rows() if table.has_objects else []:
            for key, cell in row.cells.items():
                shapes[key] = widened(shapes[key], cell)
        return pa.schema((whole(key), arrow_type(shape)) for key, shape in shapes.items())

    def _parquet_groups(self) -> Iterator[pa.Table]:
        batches = (batch for reader in self._table.parquet_readers() for batch in reader.batches())
        for group in _grouped((batch, len(batch), batch.nbytes) for batch in batches):
            tables = [self._kept.empty_table(), *map(pa.table, group)]
            yield pa.concat_tables(tables, promote_options="permissive").cast(self._kept)

    def _text_groups(self) -> Iterator[pa.Table]:
        rows: list[Row]
        for rows in _grouped((row, 1, row.size) for row in self._table.rows()):
            columns = [
                pa.array([fitted(row.cells.get(key), shape) for row in rows], field.type)
                for (key, shape), field in zip(self._shapes.items(), self._kept, strict=True)
            ]
            yield pa.table(columns, schema=self._kept)


def vector_array(vectors: Any) -> pa.ListArray:
    count, width = vectors.shape
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, vectors.ravel())


def _type(column: Column) -> pa.DataType:
    if column.kind is Kind.RECORDS:
        return pa.list_(pa.struct({name: _TYPES[kind] for name, kind in column.fields}))
    return _TYPES[column.kind]


def _grouped(parts: Iterable[tuple[Any, int, int]]) -> Iterator[list[Any]]:
    """Row groups of `parts`, each given with its rows and its size."""
    group, rows, size = [], 0, 0
    for part, its_rows, its_size in parts:
        group.append(part)
        rows, size = rows + its_rows, size + its_size
        if rows >= _GROUP_ROWS or size >= MAX_ROW_CHARACTERS:
            yield group
            group, rows, size = [], 0, 0
    if group:
        yield group
