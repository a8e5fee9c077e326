"""How a cell is spelled in text and in JSON. No spelling rounds a value or stands for two."""

import base64
import json
import math
import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_NOT_FINITE = {"nan": '"NaN"', "inf": '"Infinity"', "-inf": '"-Infinity"'}
_encoded = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class ErrorValue(str):
    """A spreadsheet's `#N/A` and the like, which only look like texts."""


class PaddedNumber(str):
    """A spreadsheet's 7 that its format shows as `007`, as it does postal codes."""


class _Punctuation(str):
    pass


def is_missing(cell: Any) -> bool:
    """pandas spells a missing text as NaN."""
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or isinstance(cell, ErrorValue)


def as_text(cell: Any) -> str | None:
    """A cell as a delimited file holds it."""
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    if isinstance(cell, datetime | time):
        return str(cell).rstrip("0") if cell.microsecond else str(cell)
    if isinstance(cell, timedelta):
        return clock(cell // timedelta(microseconds=1), digits=6)
    return as_json(cell) if isinstance(cell, bool | list | dict) else str(cell)


def as_json(cell: Any) -> str:
    """Python's encoder has no exact decimals, and writes a bare NaN, which is not JSON."""
    with suppress(TypeError, ValueError, RecursionError):
        return _encoded(cell)  # Faster, where it can.
    parts, left = [], [cell]  # A stack, as a cell may be nested deeper than calls can be.
    while left:
        item = left.pop()
        if isinstance(item, list | dict) and item:
            left += reversed(_opened(item))
        else:
            parts.append(item if isinstance(item, _Punctuation) else _scalar(item))
    return "".join(parts)


def clock(ticks: int, digits: int) -> str:
    """A time of day or a duration, from its count of 10^-`digits` seconds."""
    seconds, fraction = divmod(abs(ticks), 10**digits)
    spelled = f"{'-' * (ticks < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{spelled}.{fraction:0{digits}}".rstrip("0") if fraction else spelled


def whole(text: str) -> str:
    """Half an emoji has no UTF-8, and is written as JSON spells it."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _opened(container: list[Any] | dict[str, Any]) -> list[Any]:
    if isinstance(container, list):
        items: list[Any] = [_Punctuation(",")] * (2 * len(container) - 1)
        items[::2] = container
        return [_Punctuation("["), *items, _Punctuation("]")]
    items = []
    for key, member in container.items():
        items += _Punctuation(f"{',' if items else '{'}{_encoded(key)}:"), member
    return [*items, _Punctuation("}")]


def _scalar(cell: Any) -> str:
    if type(cell) in (float, int, Decimal):
        spelled = str(cell)
        return _NOT_FINITE.get(spelled, spelled)
    return _encoded(as_text(cell) if isinstance(cell, bytes | date | time | timedelta) else cell)
