"""Results as the columns that they add to a table: a file job's, or a batch of Ray's."""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.tasks.base.options import TextOptions
from onnxruntime_ep_amx.tasks.base.rounds import Computation

# One for each input. Integers and records are in lists, of Python's own types.
# In a list, None leaves a cell empty.
Values = NDArray[Any] | list[Any]


class Kind(Enum):
    """What a column holds. Every output format of a job can write each."""

    TEXT = auto()
    REDACTED = auto()  # The input's last text, less what a job must then write nowhere.
    # An input's index. With it, columns have a value for each output row, in the inputs' order.
    ROW = auto()
    SCORE = auto()
    FLAG = auto()
    INTEGER = auto()
    NUMBER = auto()  # In 64 bits, where a score has 32.
    OFFSET = auto()  # A place in the input's last text.
    VECTOR = auto()
    # In these three, each cell is an array of its own length.
    INTEGERS = auto()
    SCORES = auto()
    VECTORS = auto()
    RECORDS = auto()  # A list of objects with the column's `fields`.
    LIST = auto()  # Of the kind of the column's one field.
    JSON = auto()  # Any value. A format with types holds it as JSON text.


class Column(NamedTuple):
    name: str
    kind: Kind
    values: Callable[[Computation[Any]], Values]
    fields: tuple[tuple[str, Kind], ...] = ()
    width: int = 0  # Of a vector.


def _errors(done: Computation[Any]) -> Values:
    return [done.usage.errors.get(index) for index in range(len(done.inputs))]


# For a task whose inputs may fail one by one. A job leaves such a row's other results empty.
ERROR_COLUMN = Column("error", Kind.TEXT, _errors)


def without_failed(column: Column, values: Values, failed: Collection[int]) -> Values:
    if not failed or column is ERROR_COLUMN:
        return values
    is_plain = isinstance(values, np.ndarray) and values.ndim == 1
    cells = np.asarray(values).tolist() if is_plain else values
    return [None if index in failed else cell for index, cell in enumerate(cells)]


def truncation_column(options: TextOptions) -> list[Column]:
    def values(done: Computation[Any]) -> Values:
        return np.array([row.truncated for row in done.inputs], bool)

    return [Column("truncated", Kind.FLAG, values)] * options.mark_truncated


def find_kind(columns: Iterable[Column], kind: Kind) -> int | None:
    return next((index for index, column in enumerate(columns) if column.kind is kind), None)


def replaces_text(columns: Iterable[Column]) -> bool:
    """Whether the input's last text is left out: it is secret, or many rows would repeat it."""
    return any(column.kind in (Kind.REDACTED, Kind.ROW) for column in columns)


def named_apart(columns: list[Column], names: Iterable[str]) -> list[Column]:
    """All their names start with `predicted_` if the table has one of them already."""
    taken = {name.strip().casefold() for name in names}
    while any(column.name.casefold() in taken for column in columns):
        columns = [column._replace(name=f"predicted_{column.name}") for column in columns]
    return columns


def unique(names: Sequence[str]) -> list[str]:
    """Keys for a header that repeats a name: the second `a` is `a_1`."""
    taken, repeats = set(names), dict[str, int]()
    keys = []
    for name in names:
        key = name
        while name in repeats and key in taken:
            repeats[name] += 1
            key = f"{name}_{repeats[name]}"
        repeats.setdefault(name, 0)
        taken.add(key)
        keys.append(key)
    return keys
