"""JSON Schemas as callers give them, checked and made ready for a grammar."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, PydanticUserError

from onnxruntime_ep_amx.messages import AmxError

Json = dict[str, Any]
Schema = Mapping[str, Any] | type[BaseModel]

MAX_SCHEMA_BYTES = 100_000  # As JSON. All the tools of a request count as one.

_EXACT = 2**53  # llguidance reads every number as a double.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LEAST_STEP = 1e-30
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9][0-9]{_FOURTH}|{_FOURTH}00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-(02-([01].|2[0-8])|(0[^2]|1.)-..)|{_LEAP_YEAR}-02-29)"
_FORMATS = {"date": f"^{_DATE}", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}...:..:[0-5]"}
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties")
_ALTERNATIVES = {"$ref", "anyOf", "const", "enum"}
_ON_KEYS = {"properties", "required", "additionalProperties", "patternProperties", "minProperties"}


def as_json(value: object, name: str) -> str:
    """Any pydantic model in it stands for its schema."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError, PydanticUserError) as error:
        raise AmxError(f"{name} cannot be written as JSON: {error}") from error


def bounded_copy(value: object, name: str) -> Any:
    text = as_json(value, name)
    if (size := len(text.encode(errors="replace"))) > MAX_SCHEMA_BYTES:
        raise AmxError(f"{name} has {size:,} bytes, and may have {MAX_SCHEMA_BYTES:,}")
    return json.loads(text)


def read_schema(given: object, name: str = "schema") -> Json:
    """A copy whose grammar gives only values that fit the original."""
    schema = bounded_copy(given, name)
    if not isinstance(schema, dict):
        raise AmxError(f"{name} must be a JSON Schema or a pydantic model, not {given!r:.40}")
    parts = list(_subschemas(schema))
    for part in parts:
        if fault := _fault(part):
            raise AmxError(f"{name} cannot be enforced: {fault}")
    may_close = not any(map(_intersects, parts))
    for part in parts:
        if may_close:
            _close(part)
        _narrow_bounds(part)
        _narrow_format(part)
    return schema


def alternatives(schema: object, root: Json) -> Iterator[Json]:
    """A value that fits `schema` fits one of these, which neither refer nor branch."""
    left, followed = [schema], set[str]()
    while left:
        part = left.pop()
        if not isinstance(part, dict):
            yield {}
        elif isinstance(reference := part.get("$ref"), str):
            left += [] if reference in followed else [_referred(reference, root)]
            followed.add(reference)
        elif "type" in part or not (branches := _branches(part)):
            yield part
        else:
            left += branches


def _plain(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return value.model_json_schema()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds {value!r:.40}")


def _subschemas(schema: Json) -> Iterator[Json]:
    left: list[object] = [schema]
    while left:
        part = left.pop()
        if isinstance(part, list):
            left += part
        elif isinstance(part, dict):
            yield part
            left += map(part.get, _NESTED)
            left += ([*its.values()] for its in map(part.get, _MAPS) if isinstance(its, dict))


def _fault(part: Json) -> str | None:
    """What llguidance would let through wrongly, or refuse in words that do not help."""
    if not str(reference := part.get("$ref", "#")).startswith("#"):
        return f"its $ref {reference!r:.200} is outside it, and nothing is fetched"
    least, required = part.get("minProperties"), _listed(part.get("required"))
    if isinstance(least, int | float) and least > len(required) + 1:
        return "with this minProperties, a key could be repeated to make up the count"
    if any(abs(value) > _EXACT for value in _integers([part.get("const"), part.get("enum")])):
        return "a const or an enum holds an integer beyond 2^53"
    for key, side in _BOUNDS.items():
        if isinstance(bound := part.get(key), int | float) and -side * bound >= _EXACT:
            return f"its {key} leaves only numbers beyond 2^53"
    return None


def _integers(value: object) -> list[int]:
    found: list[int] = []
    json.loads(json.dumps(value), parse_int=lambda digits: found.append(int(digits)))
    return found


def _intersects(part: Json) -> bool:
    """Whether an object's keys may be described in several places at once."""
    beside = len(part.keys() & _ALTERNATIVES) + bool(part.keys() & _ON_KEYS)
    return beside > 1 or "oneOf" in part or len(_listed(part.get("allOf"))) + beside > 1


def _close(part: Json) -> None:
    """A small model would go on inventing keys."""
    listed, required = part.get("properties"), _listed(part.get("required"))
    is_whole = isinstance(listed, dict) and all(str(name) in listed for name in required)
    if is_whole and part.keys() & _ON_KEYS <= {"properties", "required"}:
        part["additionalProperties"] = False


def _narrow_bounds(part: Json) -> None:
    """int64's bounds have no exact double, and llguidance lets 1 into a range such as (1, 1.5]."""
    for key, side in _BOUNDS.items():
        if part.get(key) is True:  # Draft 4's way.
            part[key] = part.get("minimum" if side < 0 else "maximum", False)
        if not isinstance(bound := part.get(key), int | float) or isinstance(bound, bool):
            continue
        if side * bound > _EXACT:
            part[key] = side * _EXACT
        elif key.startswith("exclusive") and bound % 1 == 0 and side * bound <= 0:
            part[key] = bound - side * max(math.ulp(bound), _LEAST_STEP)


def _narrow_format(part: Json) -> None:
    """llguidance takes the year 0, and February 29 and a leap second at any time."""
    if pattern := _FORMATS.get(str(part.get("format"))):
        part["allOf"] = [*_listed(part.get("allOf")), {"pattern": pattern}]


def _branches(part: Json) -> list[Any]:
    return _listed(part.get("anyOf") or part.get("oneOf")) or _listed(part.get("allOf"))[:1]


def _referred(reference: str, root: Json) -> object:
    part: object = root
    for key in reference.split("/")[1:]:
        part = part.get(key) if isinstance(part, dict) else None
    return part


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
