"""A Parquet file of the input's columns and a finished job's results."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from onnxruntime_ep_amx.jobs.arrow_cells import cells_of
from onnxruntime_ep_amx.jobs.cell_types import arrow_type, fitted, widened
from onnxruntime_ep_amx.jobs.cells import as_json, whole
from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.offsets import with_written_offsets
from onnxruntime_ep_amx.jobs.parquet_metadata import with_metadata
from onnxruntime_ep_amx.jobs.reading import Table
from onnxruntime_ep_amx.jobs.result_batches import Batches, joining
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import MAX_ROW_CHARACTERS
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import Column, unique

_GROUP_ROWS = 2048  # What the writer holds in memory.


class ParquetOutput(Batches):
    def __init__(self, table: Table, results: Sequence[Column]) -> None:
        super().__init__(results)
        self._text_key = table.text_keys[-1]
        self._kept = _Copied(table) if table.format is Format.PARQUET else _Inferred(table)

    def render(self, scored: Scored) -> bytes:
        return super().render(with_written_offsets(scored, self._results, self._text_key))

    def join(self, results: Path, output: Path) -> None:
        schema = self._kept.schema_with(self.schema)
        with (
            joining(results) as stored,
            output.open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=_repetitive(schema)) as writer,
        ):
            for columns in self._kept.groups():
                added = stored.take(len(columns[0])).columns
                writer.write_table(pa.table([*columns, *added], schema=schema))


class _Copied:
    """The columns of Parquet files, with their own types."""

    def __init__(self, table: Table) -> None:
        self._table = table
        read = [(reader.schema, reader.stored) for reader in table.parquet_readers()]
        schemas, self._stored = zip(*read, strict=True)
        try:
            unified = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise AmxError(f"The input's files cannot make one table: {error}") from error
        in_all = set(unified.names).intersection(*(schema.names for schema in schemas))
        index = self._stored[0].range_index if len(schemas) == 1 else None  # Metadata holds it.
        self._fields = [
            field if field.name in in_all else field.with_nullable(True)
            for field in unified
            if not index or field.name != index.field
        ]
        for shard, reader in zip(table.shards, table.parquet_readers(), strict=True):
            changed = [it for it in reader.schema if it.type != unified.field(it.name).type]
            for group in reader.row_groups() if changed else []:
                for batch in group:
                    for field in changed:
                        _check_cast(batch[field.name], unified.field(field.name), shard.name)

    def schema_with(self, results: pa.Schema) -> pa.Schema:
        return with_metadata(pa.schema([*self._fields, *results]), self._stored)

    def groups(self) -> Iterator[list[pa.ChunkedArray]]:
        """None spans two of the input's, whose categories might be too many for one."""
        for reader in self._table.parquet_readers():
            for batches in reader.row_groups():
                for group in _grouped((batch, len(batch), batch.nbytes) for batch in batches):
                    table = pa.Table.from_batches(group)
                    yield [
                        _as_type(table[field.name], field.type)
                        if field.name in reader.schema.names
                        else pa.nulls(len(table), field.type)
                        for field in self._fields
                    ]


class _Inferred:
    """The columns of any other format, with the types that hold all their cells."""

    def __init__(self, table: Table) -> None:
        self._table = table
        shapes = self._shapes = dict.fromkeys(table.columns, None if table.has_types else "str")
        for row in table.rows() if table.has_types else []:
            for key, cell in row.cells.items():
                shapes[key] = widened(shapes[key], cell)
        if not table.has_objects:  # Among a sheet's texts, a number is one more.
            shapes |= {key: "str" for key, shape in shapes.items() if shape == "json"}

    def schema_with(self, results: pa.Schema) -> pa.Schema:
        names = unique([whole(key) or f"column{index}" for index, key in enumerate(self._shapes)])
        types = map(arrow_type, self._shapes.values())
        return pa.schema([*map(pa.field, names, types), *results])

    def groups(self) -> Iterator[list[pa.Array]]:
        for rows in _grouped((row, 1, row.size) for row in self._table.rows()):
            yield [
                pa.array([fitted(row.cells.get(key), shape) for row in rows], arrow_type(shape))
                for key, shape in self._shapes.items()
            ]


def _repetitive(schema: pa.Schema) -> list[str]:
    """All but vectors' floats, whose dictionary costs much time and is then thrown away."""
    pq.write_metadata(schema, footer := pa.BufferOutputStream())
    return [
        leaf.path
        for leaf in pq.read_metadata(pa.BufferReader(footer.getvalue())).schema
        if not (leaf.max_repetition_level and leaf.physical_type in ("FLOAT", "DOUBLE"))
    ]


def _as_type(column: Any, kind: pa.DataType) -> Any:
    return column if column.type == kind else column.cast(kind)


def _check_cast(column: pa.Array, field: pa.Field, file: str) -> None:
    """Arrow's common type may round a value, as a float does a decimal, or not hold it at all."""
    try:
        cast = column.cast(field.type)
        is_empty = column.null_count == len(column)
        is_kept = is_empty or as_json(cells_of(cast.cast(column.type))) == as_json(cells_of(column))
    except (pa.ArrowException, ValueError):
        is_kept = False
    if not is_kept:
        raise AmxError(
            f"The input's files cannot make one table: the column {field.name!r} is {column.type} "
            f"in {file}, and {field.type}, which the others need, would change its values"
        )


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
