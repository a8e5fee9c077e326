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
from onnxruntime_ep_amx.jobs.output_rows import OutputRows
from onnxruntime_ep_amx.jobs.parquet_metadata import with_metadata
from onnxruntime_ep_amx.jobs.reading import Table
from onnxruntime_ep_amx.jobs.result_batches import Batches, joining
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import MAX_ROW_CHARACTERS
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import Column, unique

_GROUP_ROWS = 2048  # What the writer holds in memory.


class ParquetOutput(Batches):
    def __init__(self, table: Table, results: Sequence[Column], rows: OutputRows) -> None:
        super().__init__(results)
        self._text_key, self._row_column = rows.written_text_key, rows.row_column
        self._kept = (_Copied if table.format is Format.PARQUET else _Inferred)(table, rows)

    def render(self, scored: Scored) -> bytes:
        return super().render(with_written_offsets(scored, self._results, self._text_key))

    def join(self, results: Path, output: Path) -> None:
        schema = self._kept.schema_with(self.schema)
        with (
            joining(results, self._row_column) as stored,
            output.open("wb") as file,
            pq.ParquetWriter(file, schema, use_dictionary=_repetitive(schema)) as writer,
        ):
            for count, columns in self._kept.groups():
                rows, added = stored.take(count)
                if len(rows) == count:
                    writer.write_table(pa.table([*columns, *added.columns], schema=schema))
                    continue
                for first in range(0, len(rows), _GROUP_ROWS):
                    part = slice(first, first + _GROUP_ROWS)
                    repeated = [_taken(column, rows[part]) for column in columns]
                    writer.write_table(pa.table([*repeated, *added[part].columns], schema=schema))


class _Copied:
    """The columns of Parquet files, with their own types."""

    def __init__(self, table: Table, rows: OutputRows) -> None:
        self._table = table
        read = [(reader.schema, reader.stored) for reader in table.parquet_readers()]
        schemas, self._stored = zip(*read, strict=True)
        try:
            unified = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise AmxError(f"The input's files cannot make one table: {error}") from error
        in_all = set(unified.names).intersection(*(schema.names for schema in schemas))
        is_one_range = len(schemas) == 1 and rows.row_column is None
        index = self._stored[0].range_index if is_one_range else None  # Metadata holds it.
        self._fields = [
            field if field.name in in_all else field.with_nullable(True)
            for field in unified
            if field.name in rows.kept and not (index and field.name == index.field)
        ]
        for shard, reader in zip(table.shards, table.parquet_readers(), strict=True):
            kept = (it for it in reader.schema if it.name in rows.kept)
            changed = [it for it in kept if it.type != unified.field(it.name).type]
            for group in reader.row_groups() if changed else []:
                for batch in group:
                    for field in changed:
                        _check_cast(batch[field.name], unified.field(field.name), shard.name)

    def schema_with(self, results: pa.Schema) -> pa.Schema:
        return with_metadata(pa.schema([*self._fields, *results]), self._stored)

    def groups(self) -> Iterator[tuple[int, list[pa.ChunkedArray]]]:
        """None spans two of the input's, whose categories might be too many for one."""
        for reader in self._table.parquet_readers():
            for batches in reader.row_groups():
                for group in _grouped((batch, len(batch), batch.nbytes) for batch in batches):
                    table = pa.Table.from_batches(group)
                    columns = [
                        _as_type(table[field.name], field.type)
                        if field.name in reader.schema.names
                        else pa.nulls(len(table), field.type)
                        for field in self._fields
                    ]
                    yield len(table), columns


class _Inferred:
    """The columns of any other format, with the types that hold all their cells."""

    def __init__(self, table: Table, rows: OutputRows) -> None:
        self._table = table
        shapes = self._shapes = dict.fromkeys(rows.kept, None if table.has_types else "str")
        for row in table.rows() if table.has_types else []:
            for key, cell in row.cells.items():
                if key in shapes:
                    shapes[key] = widened(shapes[key], cell)
        if not table.has_objects:  # Among a sheet's texts, a number is one more.
            shapes |= {key: "str" for key, shape in shapes.items() if shape == "json"}

    def schema_with(self, results: pa.Schema) -> pa.Schema:
        names = unique([whole(key) or f"column{index}" for index, key in enumerate(self._shapes)])
        types = map(arrow_type, self._shapes.values())
        return pa.schema([*map(pa.field, names, types), *results])

    def groups(self) -> Iterator[tuple[int, list[pa.Array]]]:
        for rows in _grouped((row, 1, row.size) for row in self._table.rows()):
            columns = [
                pa.array([fitted(row.cells.get(key), shape) for row in rows], arrow_type(shape))
                for key, shape in self._shapes.items()
            ]
            yield len(rows), columns


def _repetitive(schema: pa.Schema) -> list[str]:
    """All but vectors' floats, whose dictionary costs much time and is then thrown away."""
    pq.write_metadata(schema, footer := pa.BufferOutputStream())
    return [
        leaf.path
        for leaf in pq.read_metadata(pa.BufferReader(footer.getvalue())).schema
        if not (leaf.max_repetition_level and leaf.physical_type in ("FLOAT", "DOUBLE"))
    ]


def _taken(column: Any, rows: Any) -> Any:
    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # For views, such as Polars' strings.
        return pa.concat_arrays([part for row in rows for part in column[row : row + 1].chunks])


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
