"""Parquet through Arrow, a few rows at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from onnxruntime_ep_amx.jobs.rows import BadLine, Record, unique

_BATCH_ROWS = 256


class ParquetReader:
    def __init__(self, file: IO[bytes]) -> None:
        with _as_bad_file():
            self._file = pq.ParquetFile(
                file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
            )
        fields = self._file.schema_arrow
        self.names: list[str] = fields.names
        self.schema = pa.schema(map(pa.Field.with_name, fields, unique(self.names)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        with _as_bad_file():
            for group in range(self._file.num_row_groups):
                for batch in self._file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    yield batch.rename_columns(self.schema.names)

    def records(self, keys: list[str]) -> Iterator[Record]:
        number = 0
        for batch in self.batches():
            with _as_bad_file():
                columns = [_cells(batch[key]) for key in keys]
            size = batch.nbytes // max(1, len(batch))
            for cells in zip(*columns, strict=True):
                number += 1
                yield Record(number, dict(zip(keys, cells, strict=True)), size)


@contextmanager
def _as_bad_file() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, UnicodeError, OverflowError, KeyError) as error:
        raise BadLine(str(error)) from error


def _cells(column: pa.Array) -> list[Any]:
    """Python has no nanoseconds and no float32, so Arrow spells those."""
    spelled = _with_leaves(column.type, pa.string())
    plain = column
    if spelled != column.type:
        plain = column.cast(spelled).cast(_with_leaves(column.type, pa.float64()))
    cells: list[Any] = plain.to_pylist(maps_as_pydicts="strict")
    if pa.types.is_timestamp(column.type) or pa.types.is_time(column.type):
        return [cell and re.sub(r"(?:\.0+|(\.\d*?)0+)(?!\d)", r"\1", cell) for cell in cells]
    return cells


def _with_leaves(kind: pa.DataType, float32: pa.DataType) -> pa.DataType:
    """`kind` with text for its dates and times, and another type for its float32s."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_leaves(field.type, float32)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        item = _with_leaves(kind.value_type, float32)
        return kind if item == kind.value_type else pa.large_list(item)
    if pa.types.is_timestamp(kind) or pa.types.is_time(kind) or pa.types.is_date(kind):
        return pa.string()
    return float32 if kind == pa.float32() else kind
