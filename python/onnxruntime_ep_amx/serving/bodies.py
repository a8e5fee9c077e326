"""From a request's bytes to its checked fields."""

import asyncio
import codecs
import re
from contextlib import aclosing
from http import HTTPStatus
from typing import Annotated, Any, ClassVar, Self, TypeVar

import orjson
from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, WithJsonSchema

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving.limits import CLIENT_SECONDS, MAX_NESTING, Refusal, too_large

Item = TypeVar("Item")
# For a plain list, pydantic would make an error for each of a million bad items.
Many = Annotated[list[Item], Field(fail_fast=True)]

_SHOWN_CHARACTERS = 60
_NULL = {"type": "null"}
# Labels for a provider's records, and hints on how to schedule. None changes a result.
_IGNORED = (
    "metadata",
    "options",
    "priority",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "user",
)
# An escaped backslash, a pair of surrogates, or a lone one.
_ESCAPE = re.compile(rb"(?i)\\(?:\\|ud[89ab]..\\ud[c-f]..|u(d[89a-f][0-9a-f]{2}))")


def described_as(kind: Any) -> WithJsonSchema:
    """For a field of type Any, which is checked where it is used, with a better message."""
    return WithJsonSchema(TypeAdapter(kind).json_schema())


def _describe(schema: dict[str, Any], fields: "type[Fields]") -> None:
    """Adds to pydantic's schema what `parse` does."""
    properties = schema["properties"]
    properties |= {name: {"const": value} for name, value in fields.NEUTRAL.items()}
    for name in properties.keys() - schema.get("required", []):
        field = properties[name]
        notes = {key: field.pop(key) for key in ("title", "description", "default") if key in field}
        kinds = [kind for kind in field.get("anyOf", [field]) if kind != _NULL]
        properties[name] = notes | {"anyOf": [*kinds, _NULL]}
    properties |= {name: {"description": "Ignored"} for name in fields.ignored()}
    schema["additionalProperties"] = _NULL


class Fields(BaseModel):
    """A JSON object. A null is a field left out, and a field that is not declared is refused."""

    model_config = ConfigDict(strict=True, json_schema_extra=_describe)

    # Options that we lack, each with the value at which it asks for nothing.
    NEUTRAL: ClassVar[dict[str, object]] = {}
    # Options that ask for nothing at any value, beside those that every route ignores.
    IGNORED: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def ignored(cls) -> list[str]:
        return [name for name in (*_IGNORED, *cls.IGNORED) if name not in cls.model_fields]

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        ignored = cls.ignored()
        given = {
            name: value
            for name, value in body.items()
            if value is not None and value != cls.NEUTRAL.get(name) and name not in ignored
        }
        for name in given:
            if name in cls.NEUTRAL:
                neutral = orjson.dumps(cls.NEUTRAL[name]).decode()
                raise AmxError(f"The option {name} is not supported, other than as {neutral}")
            if name not in cls.model_fields:
                raise AmxError(f"The option {name[:_SHOWN_CHARACTERS]} is not supported")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise AmxError(f"{first['loc'][0]}: {first['msg']}") from None


async def read_body(request: Request, most: int) -> bytearray:
    refusal = f"The body is larger than {most:,} bytes (max_body_bytes)"
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(refusal)
    body = bytearray()
    try:
        async with asyncio.timeout(CLIENT_SECONDS), aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > most:
                    raise too_large(refusal)
    except TimeoutError:
        message = f"The body did not arrive within {CLIENT_SECONDS} seconds"
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return body


def parse_object(body: bytearray) -> dict[str, Any]:
    """Changes `body`."""
    if body.startswith(codecs.BOM_UTF8):  # As Windows saves a file.
        del body[: len(codecs.BOM_UTF8)]
    try:
        parsed = _loads(body)
    except orjson.JSONDecodeError as error:
        raise AmxError(f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise AmxError("The body must be a JSON object")
    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
        if not level:
            return parsed
    raise AmxError(f"The body is nested more than {MAX_NESTING} deep")


def _loads(body: bytearray) -> Any:
    """A lone surrogate, as JavaScript leaves where it cuts an emoji in two, becomes U+FFFD."""
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        for escape in _ESCAPE.finditer(body):
            if escape[1]:
                body[escape.start(1) : escape.end(1)] = b"fffd"
        return orjson.loads(body)
