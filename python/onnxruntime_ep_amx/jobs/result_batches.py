"""Results as Arrow batches, for an output that cannot grow and is joined with them at the end."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.cells import as_json
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values

_TYPES = {
    Kind.TEXT: pa.string(),
    Kind.REDACTED: pa.string(),
    Kind.ROW: pa.int64(),
    Kind.SCORE: pa.float32(),
    Kind.FLAG: pa.bool_(),
    Kind.INTEGER: pa.int64(),
    Kind.NUMBER: pa.float64(),
    Kind.JSON: pa.string(),
    Kind.OFFSET: pa.int64(),
    Kind.VECTOR: pa.list_(pa.float32()),
    Kind.INTEGERS: pa.list_(pa.int32()),
    Kind.SCORES: pa.list_(pa.float32()),
    Kind.VECTORS: pa.list_(pa.list_(pa.float32())),
}


class Batches:
    def __init__(self, results: Sequence[Column]) -> None:
        self._results = results
        self.schema = pa.schema((column.name, _type(column)) for column in results)

    def header(self) -> bytes:
        return bytes(self.schema.serialize())

    def render(self, scored: Scored) -> bytes:
        arrays = [_array(*pair) for pair in zip(self._results, scored.values, strict=True)]
        batch = pa.record_batch(arrays, self.schema)
        if not all(scored.has_text):
            has_text = np.array(scored.has_text)
            batch = batch.take(pa.array(has_text.cumsum() - 1, mask=~has_text))
        return bytes(batch.serialize())


class StoredResults:
    """Gives them out as the input's rows come by. Any `row_column` tells whose they are."""

    def __init__(self, stream: pa.RecordBatchReader, row_column: int | None) -> None:
        self._batches, self._held = iter(stream), stream.schema.empty_table()
        self._row_column, self._counts = row_column, np.empty(0, int)

    def take(self, count: int) -> tuple[NDArray[np.int64], pa.Table]:
        """The results of so many rows, and for each result, which of those rows it belongs to."""
        if not self.has(count):
            raise RunError("The input grew while it was scored: add --resume")
        rows, self._counts = np.arange(count).repeat(self._counts[:count]), self._counts[count:]
        taken, self._held = self._held[: len(rows)], self._held[len(rows) :]
        return rows, taken.combine_chunks()

    def has(self, count: int) -> bool:
        while len(self._counts) < count and (batch := next(self._batches, None)) is not None:
            self._held = pa.concat_tables([self._held, pa.table(batch)])
            self._counts = np.append(self._counts, self._results_per_row(batch))
        return len(self._counts) >= count

    def _results_per_row(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        if self._row_column is None:
            return np.ones(len(batch), int)
        numbers = batch[self._row_column].fill_null(0).to_numpy()  # 0 is a row with no text.
        starts = np.flatnonzero((np.diff(numbers, prepend=0) != 0) | (numbers == 0))
        return np.diff(starts, append=len(batch))


@contextmanager
def joining(path: Path, row_column: int | None) -> Iterator[StoredResults]:
    """The block must take them all."""
    with path.open("rb") as file:
        yield (results := StoredResults(pa.ipc.open_stream(file), row_column))
        if results.has(1):
            raise RunError("The input lost rows while it was scored")


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        yield from pa.ipc.open_stream(file)


def vector_array(vectors: Any) -> pa.ListArray:
    count, width = vectors.shape
    return pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * width, vectors.ravel())


def _array(column: Column, values: Values) -> pa.Array:
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return vector_array(values)
    if column.kind is Kind.VECTORS:  # Arrow takes only arrays of one dimension.
        values = [list(cell) for cell in values]
    elif column.kind is Kind.JSON:
        values = [None if cell is None else as_json(cell) for cell in values]
    return pa.array(values, _type(column))


def _type(column: Column) -> pa.DataType:
    if column.kind is Kind.RECORDS:
        return pa.list_(pa.struct({name: _TYPES[kind] for name, kind in column.fields}))
    if column.kind is Kind.LIST:
        return pa.list_(_TYPES[column.fields[0][1]])
    return _TYPES[column.kind]
