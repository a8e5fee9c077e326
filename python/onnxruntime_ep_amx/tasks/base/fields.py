"""A JSON Schema's fields, as typed columns."""

from typing import Any, NamedTuple

from onnxruntime_ep_amx.generation.schemas import Json, alternatives
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import Kind

_KINDS = {"string": Kind.TEXT, "integer": Kind.INTEGER, "number": Kind.NUMBER, "boolean": Kind.FLAG}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_INT64 = range(-(2**63), 2**63)


class Field(NamedTuple):
    key: str | None  # None for the whole value.
    kind: Kind
    item: Kind | None = None  # Of a list.

    def cell(self, value: Any) -> Any:
        """Refuses a number that its column would change."""
        value = value if self.key is None else value.get(self.key)
        if self.item and value:
            return [self._checked(each, self.item) for each in value]
        return self._checked(value, self.kind)

    def _checked(self, value: Any, kind: Kind) -> Any:
        if value is None or kind not in (Kind.INTEGER, Kind.NUMBER):
            return value
        if kind is Kind.INTEGER and int(value) in _INT64:
            return int(value)
        if kind is Kind.NUMBER and abs(value) < 1e308 and float(value) == value:
            return float(value)
        raise AmxError(f"{self.key or 'The reply'} is {value!r:.40}, which 64 bits cannot hold")


def fields_of(schema: Json) -> list[Field]:
    """One for each property of an object, and else one for the whole."""
    match list(alternatives(schema, schema)):
        case [{"type": "object", "properties": dict(properties)}] if properties:
            return [_field(key, its, schema) for key, its in properties.items()]
    return [_field(None, schema, schema)]


def _field(key: str | None, schema: object, root: Json) -> Field:
    if _types(schema, root) == {"array"}:
        arrays = [it for it in alternatives(schema, root) if it.get("type") != "null"]
        items = {"anyOf": [None if "prefixItems" in it else it.get("items") for it in arrays]}
        if (item := _kind(items, root)) is not Kind.JSON:
            return Field(key, Kind.LIST, item)
    return Field(key, _kind(schema, root))


def _kind(schema: object, root: Json) -> Kind:
    types = _types(schema, root)
    types -= {"integer"} if "number" in types else set()
    return _KINDS.get(types.pop(), Kind.JSON) if len(types) == 1 else Kind.JSON


def _types(schema: object, root: Json) -> set[str]:
    """Beside null, which is an empty cell."""
    types = set[str]()
    for part in alternatives(schema, root):
        if given := part.get("type"):
            types |= {given} if isinstance(given, str) else set(given)
        else:
            values = part.get("enum", [part.get("const", ...)])
            types |= {_TYPE_NAMES.get(type(value), "any") for value in values}
    return types - {"null"}
