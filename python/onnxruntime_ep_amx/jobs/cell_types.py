"""Parquet's types for the cells of JSON and of a sheet. A string always stays a string."""

from collections.abc import Mapping
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from onnxruntime_ep_amx.jobs.cells import as_json, as_text, whole

# A shape is None for no value yet, a name in _TYPES, [the items' shape] or {key: shape}.
Shape = Any

_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),  # An integer that a float would round.
    "unsigned": pa.uint64(),
    "float": pa.float64(),
    "str": pa.string(),
    "date": pa.date32(),
    "datetime": pa.timestamp("us"),
    "time": pa.time64("us"),
    "timedelta": pa.duration("us"),
    "json": pa.string(),  # Values with no type in common, each spelled as JSON.
}
_WIDER = {
    frozenset(pair): pair[1] for pair in [("int", "long"), ("int", "float"), ("date", "datetime")]
}
# An object with more keys is a mapping rather than a record, and a field for each would make the
# work quadratic.
_MOST_FIELDS = 256
_DEEPEST = 16


def widened(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The shape that holds `value` too."""
    if value is None or shape == "json":
        return shape
    if depth > _DEEPEST:
        return "json"
    if isinstance(value, dict) and isinstance(shape, dict | None):
        shape = shape or {}
        for key, member in value.items():
            shape[key] = widened(shape.get(key), member, depth + 1)
        return shape if len(shape) <= _MOST_FIELDS else "json"
    if isinstance(value, list) and isinstance(shape, list | None):
        (items,) = shape or [None]
        for item in value:
            items = widened(items, item, depth + 1)
        return [items]
    if isinstance(value, dict | list) or isinstance(shape, dict | list):
        return "json"
    name = _name(value)
    return name if shape in (None, name) else _WIDER.get(frozenset({shape, name}), "json")


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, list):
        return pa.list_(arrow_type(shape[0]))
    if isinstance(shape, dict) and shape:
        return pa.struct({whole(key): arrow_type(member) for key, member in shape.items()})
    return _TYPES[shape or "json"]


def fitted(value: Any, shape: Shape) -> Any:
    """`value` as Arrow takes it for the type of `shape`."""
    if value is None:
        return None
    if isinstance(shape, list):
        return [fitted(item, shape[0]) for item in value]
    if isinstance(shape, Mapping) and shape:
        return {whole(key): fitted(member, shape[key]) for key, member in value.items()}
    if shape == "str":
        return whole(as_text(value) or "")
    if shape == "float":
        return float(value)
    if shape == "datetime" and not isinstance(value, datetime):
        return datetime.combine(value, time())
    return whole(as_json(value)) if shape in ("json", {}) else value


def _name(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:
        return "long" if -(2**63) <= value < 2**63 else "unsigned" if 0 < value < 2**64 else "json"
    if isinstance(value, Decimal):  # Programs spell a float with its fewest digits, or with 17.
        spellings = repr(float(value)), f"{float(value):.17g}"
        return "float" if value in map(Decimal, spellings) else "json"
    return "str" if isinstance(value, str) else type(value).__name__
