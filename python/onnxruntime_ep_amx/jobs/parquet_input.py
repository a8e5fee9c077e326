"""Parquet through Arrow, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.arrow_cells import cells_of
from onnxruntime_ep_amx.jobs.data_sets import Partition
from onnxruntime_ep_amx.jobs.parquet_metadata import Stored, range_index
from onnxruntime_ep_amx.jobs.rows import BadLine, Record
from onnxruntime_ep_amx.tasks.base.columns import unique

_BATCH_ROWS = 256
_FAILURES = pa.ArrowException, OSError, ValueError, OverflowError, KeyError


class ParquetReader:
    """A file's columns, then those that only its metadata and its folders' names hold."""

    def __init__(self, file: IO[bytes], partition: Partition, *, is_alone: bool) -> None:
        with _blaming():
            self._file = _open(file, _int96_unit(file))
            stored = self._file.schema_arrow
        index = range_index(stored, self._file.metadata.num_rows, is_alone=is_alone)
        self.stored = Stored(stored, index)
        self._constants = {
            name: pa.scalar(value, pa.int32() if _fits_int32(value) else None)
            for name, value in partition.items()
            if name not in stored.names
        }
        fields = [
            *stored,
            *([pa.field(index.field, pa.int64())] if index else []),
            *(pa.field(name, value.type) for name, value in self._constants.items()),
        ]
        self.names: list[str] = [field.name for field in fields]
        self.schema = pa.schema(map(pa.Field.with_name, fields, unique(self.names)))

    def row_groups(self) -> Iterator[Iterator[pa.RecordBatch]]:
        first = 0
        for group in range(self._file.num_row_groups):
            yield self._batches(group, first)
            first += self._file.metadata.row_group(group).num_rows

    def records(self, keys: list[str]) -> Iterator[Record]:
        number = 0
        for batch in (batch for group in self.row_groups() for batch in group):
            columns = []
            for key in keys:
                with _blaming(key):
                    columns.append(cells_of(batch[key]))
            size = batch.nbytes // max(1, len(batch))
            for cells in zip(*columns, strict=True):
                number += 1
                yield Record(number, dict(zip(keys, cells, strict=True)), size)

    def _batches(self, group: int, first: int) -> Iterator[pa.RecordBatch]:
        try:
            for batch in self._read(group):
                added = [pa.repeat(value, len(batch)) for value in self._constants.values()]
                if index := self.stored.range_index:
                    added.insert(0, pa.array(index.values[first : first + len(batch)]))
                yield pa.record_batch([*batch.columns, *added], schema=self.schema)
                first += len(batch)
        except _FAILURES as error:
            for name in self.stored.schema.names:  # Arrow does not say which is at fault.
                with _blaming(name):
                    for _ in self._read(group, [name]):
                        pass
            raise BadLine(str(error)) from error

    def _read(self, group: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        yield from self._file.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


@contextmanager
def _blaming(column: str | None = None) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        place = "" if column is None else f"in the column {column!r}, "
        raise BadLine(f"{place}{error}") from error


def _open(file: IO[bytes], int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        buffer_size=1 << 16,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _int96_unit(file: IO[bytes]) -> str:
    """INT96 holds nanoseconds of any year. Arrow's end in 2262, where they wrap around."""
    coarse, fine = _open(file, "us"), _open(file, "ns")
    too_fine = too_far = None
    for path in (leaf.path for leaf in coarse.schema if leaf.physical_type == "INT96"):
        readings = (each.iter_batches(columns=[path], use_threads=False) for each in (coarse, fine))
        for batches in zip(*readings, strict=True):
            microseconds, nanoseconds = (_leaf_ticks(batch[0]) for batch in batches)
            if (microseconds * 1000 != nanoseconds).any():  # Both wrap alike.
                too_fine = path
            if (microseconds != nanoseconds // 1000).any():
                too_far = path
    if too_fine is not None and too_far is not None:
        raise BadLine(
            f"{too_fine!r} has nanoseconds and {too_far!r} a year outside 1677 to 2262, and no "
            "type of timestamp holds both"
        )
    return "us" if too_fine is None else "ns"


def _leaf_ticks(array: pa.Array) -> NDArray[np.int64]:
    while pa.types.is_nested(array.type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return np.asarray(array.drop_null().view(pa.int64()))


def _fits_int32(value: object) -> bool:
    """Spark and pyarrow give such a partition that type."""
    return isinstance(value, int) and abs(value) < 2**31
