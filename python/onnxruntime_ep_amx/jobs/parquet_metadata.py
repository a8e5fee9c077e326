"""What pandas and Spark say about a table in its schema's metadata, and keeping that true."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow.pandas_compat import get_logical_type

_PANDAS = b"pandas"
_SPARK = b"org.apache.spark.sql.parquet.row.metadata"
# Their readers would trust these lists of columns, and hide the results.
_OTHER_SCHEMAS = {b"avro.schema", b"parquet.avro.schema", b"iceberg.schema"}
_MALFORMED = ValueError, LookupError, TypeError, AttributeError
_SPARK_TYPES = {
    pa.string(): "string",
    pa.bool_(): "boolean",
    pa.int32(): "integer",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.null(): "void",
}


class RangeIndex(NamedTuple):
    name: Any
    field: str  # As pandas would have called its column.
    values: range


class Stored(NamedTuple):
    """What one file of the input holds."""

    schema: pa.Schema
    range_index: RangeIndex | None


def range_index(schema: pa.Schema, rows: int, *, is_alone: bool) -> RangeIndex | None:
    """An index that pandas saved as three numbers, if it says more than a row's position does."""
    with suppress(*_MALFORMED):
        (index,) = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        # Each file of a partitioned table repeats the whole table's range.
        if len(values) == rows and (name is not None or (is_alone and values != range(rows))):
            is_free = name is not None and str(name) not in schema.names
            return RangeIndex(name, str(name) if is_free else "__index_level_0__", values)
    return None


def with_metadata(schema: pa.Schema, shards: Sequence[Stored]) -> pa.Schema:
    """With what every shard says, and with pandas' and Spark's lists of columns made complete."""
    said = [shard.schema.metadata or {} for shard in shards]
    metadata = {
        key: value
        for key, value in said[0].items()
        if key not in {_PANDAS, _SPARK, *_OTHER_SCHEMAS}
        and all(value == it.get(key) for it in said)
    }
    for key, describe in (_PANDAS, _for_pandas), (_SPARK, _for_spark):
        with suppress(*_MALFORMED):  # Without it, they go by the columns' own types.
            saying = [shard for shard, its in zip(shards, said, strict=True) if key in its]
            metadata[key] = json.dumps(describe(schema, saying)).encode()
    return schema.with_metadata(metadata)


def _for_pandas(schema: pa.Schema, shards: Sequence[Stored]) -> dict[str, Any]:
    first, index = shards[0].schema.pandas_metadata, shards[0].range_index
    known = _still_true(
        schema, shards, lambda it: {c["field_name"]: c for c in it.pandas_metadata["columns"]}
    )
    levels = [it for it in first["index_columns"] if not isinstance(it, str) or it in schema.names]
    if index and index.field in schema.names:
        levels = [index.field]
        known[index.field] = _pandas_column(schema.field(index.field)) | {"name": index.name}
    elif len(shards) > 1:
        levels = [level for level in levels if isinstance(level, str)]
    # The results' names are strings, so numbers and tuples as names are read as strings too.
    names = first.get("column_indexes", [])
    are_strings = len(names) == 1 and names[0]["pandas_type"] in ("unicode", "string")
    return dict(
        first,
        index_columns=levels,
        column_indexes=names if are_strings else [],
        columns=[known.get(field.name) or _pandas_column(field) for field in schema],
    )


def _pandas_column(field: pa.Field) -> dict[str, Any]:
    is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
    logical = get_logical_type(field.type)
    return {
        "name": field.name,
        "field_name": field.name,
        "pandas_type": logical,
        "numpy_type": logical if is_number else "object",
        "metadata": {"timezone": field.type.tz} if logical == "datetimetz" else None,
    }


def _for_spark(schema: pa.Schema, shards: Sequence[Stored]) -> dict[str, Any]:
    known = _still_true(
        schema, shards, lambda it: {f["name"]: f for f in json.loads(it.metadata[_SPARK])["fields"]}
    )
    if not known:
        raise LookupError
    return {"type": "struct", "fields": [known.get(it.name) or _spark_field(it) for it in schema]}


def _spark_field(field: pa.Field) -> dict[str, Any]:
    return {"name": field.name, "type": _spark_type(field.type), "nullable": True, "metadata": {}}


def _spark_type(kind: pa.DataType) -> Any:
    if pa.types.is_list(kind):
        return {"type": "array", "elementType": _spark_type(kind.value_type), "containsNull": True}
    if pa.types.is_struct(kind):
        return {"type": "struct", "fields": list(map(_spark_field, kind))}
    return _SPARK_TYPES[kind]


def _still_true(
    schema: pa.Schema, shards: Sequence[Stored], entries: Callable[[pa.Schema], dict[str, Any]]
) -> dict[str, Any]:
    """Each column's entry, from a shard that holds the column with the type that it has now."""
    types = {field.name: field.type for field in schema}
    known: dict[str, Any] = {}
    for shard in reversed(shards):
        kept = {field.name for field in shard.schema if types.get(field.name) == field.type}
        known |= {name: entry for name, entry in entries(shard.schema).items() if name in kept}
    return known
