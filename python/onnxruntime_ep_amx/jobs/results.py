"""A window's results, on their way to an output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, Values


class Scored(NamedTuple):
    rows: list[Row]
    has_text: list[bool]
    values: list[Values]  # For each column, those of the rows that have a text.
    tokens: int = 0
    truncated: int = 0
    spelling_special: int = 0
    errors: Sequence[str] = ()  # Where and why each row failed that did.


def short_floats(values: NDArray[np.float32]) -> list[float]:
    """Each keeps the few digits that identify it as a float32."""
    return list(map(float, values.astype(str)))


def with_short_scores(column: Column, values: Values) -> Values:
    """Those in records, which an output writes as it finds them."""
    names = [name for name, kind in column.fields if kind is Kind.SCORE]

    def shortened(record: dict[str, Any]) -> dict[str, Any]:
        return record | {name: float(str(np.float32(record[name]))) for name in names}

    return [records and [*map(shortened, records)] for records in values] if names else values
