"""Arrow's values as cells, however nested. `to_pylist` rounds some, and fails on others."""

from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxruntime_ep_amx.jobs.cells import as_text, clock
from onnxruntime_ep_amx.tasks.base.columns import unique

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_SECONDS_A_DAY = 86_400


def cells_of(array: pa.Array) -> list[Any]:
    """A date or a time that Python cannot hold, or that has a zone, is its spelling."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        convert = _EXTENSIONS.get(kind.extension_name, lambda stored: stored)
        return _each(convert, cells_of(array.storage))
    if pa.types.is_dictionary(kind):
        return cells_of(array.dictionary_decode())
    if pa.types.is_nested(kind):
        valid = array.is_valid().to_pylist()
        return [cell if it else None for cell, it in zip(_nested(array), valid, strict=True)]
    if pa.types.is_temporal(kind):
        return _temporal(array)
    if kind in (pa.float16(), pa.float32()):  # The few digits that identify it as a float32.
        array = array.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    return list(array.to_pylist())


_EXTENSIONS: dict[str, Callable[[Any], Any]] = {
    "arrow.uuid": lambda stored: str(UUID(bytes=stored)),
    "arrow.bool8": bool,
}


def _each(convert: Callable[[Any], Any], cells: list[Any]) -> list[Any]:
    return [None if cell is None else convert(cell) for cell in cells]


def _nested(array: pa.Array) -> list[Any]:
    if pa.types.is_struct(array.type):
        keys = unique([field.name for field in array.type])
        members = zip(*map(cells_of, array.flatten()), strict=True)
        return [dict(zip(keys, each, strict=True)) for each in members]
    items = cells_of(array.values)
    if pa.types.is_fixed_size_list(array.type):
        starts = [(array.offset + row) * array.type.list_size for row in range(len(array))]
        return [items[start : start + array.type.list_size] for start in starts]
    offsets = array.offsets.to_numpy()
    ends = offsets + array.sizes.to_numpy() if hasattr(array, "sizes") else offsets[1:]
    lists = [items[start:end] for start, end in zip(offsets, ends, strict=False)]
    return list(map(_object, lists)) if pa.types.is_map(array.type) else lists


def _object(entries: list[dict[str, Any]]) -> dict[str | None, Any]:
    members = {as_text(key): value for key, value in map(dict.values, entries)}
    if len(members) < len(entries):
        raise ValueError("a map repeats a key, which only Parquet can hold")
    return members


def _temporal(array: pa.Array) -> list[Any]:
    kind = array.type
    if pa.types.is_date(kind):
        return _each(lambda days: _exactly(date, _day(days)), _ticks(array.cast(pa.date32())))
    digits, ticks = _DIGITS[kind.unit], _ticks(array)
    if pa.types.is_time(kind):
        return _each(lambda it: _exactly(time, clock(it, digits)), ticks)
    if pa.types.is_duration(kind):
        return _each(lambda it: _duration(it, digits), ticks)
    if not kind.tz:
        return _each(lambda it: _exactly(datetime, _moment(it, digits)), ticks)
    # Arrow's own spelling drops the seconds of a zone's offset, and with them the instant.
    seconds = pa.array(_each(lambda it: it // 10**digits, ticks), pa.timestamp("s", kind.tz))
    offsets = pc.subtract(pc.local_timestamp(seconds), seconds.view(pa.timestamp("s")))
    return [
        None if it is None else _moment(it + offset * 10**digits, digits) + _zone(offset)
        for it, offset in zip(ticks, _ticks(offsets), strict=True)
    ]


def _ticks(array: pa.Array) -> list[Any]:
    return list(array.view(pa.int32() if array.type.bit_width == 32 else pa.int64()).to_pylist())


def _day(days: int) -> str:
    return str(np.datetime64(days, "D"))


def _moment(ticks: int, digits: int) -> str:
    days, rest = divmod(ticks, _SECONDS_A_DAY * 10**digits)
    return f"{_day(days)} {clock(rest, digits)}"


def _zone(offset: int) -> str:
    spelled = clock(abs(offset), digits=0).removesuffix(":00").replace(":", "")
    return f"{'-' if offset < 0 else '+'}{spelled}" if offset else "Z"


def _exactly(kind: type[date] | type[time], spelled: str) -> date | time | str:
    with suppress(ValueError):
        if as_text(value := kind.fromisoformat(spelled)) == spelled:
            return value
    return spelled


def _duration(ticks: int, digits: int) -> timedelta | str:
    microseconds, rest = divmod(ticks * 10**6, 10**digits)
    with suppress(OverflowError):
        if not rest:
            return timedelta(microseconds=microseconds)
    return clock(ticks, digits)
