"""From a request's bytes to its checked fields."""

import asyncio
from contextlib import aclosing
from http import HTTPStatus
from typing import Any, ClassVar, Self

import orjson
from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.serving.limits import CLIENT_SECONDS, MAX_NESTING, Refusal, too_large

_SHOWN_CHARACTERS = 60


class Fields(BaseModel):
    """A JSON object. A null is a field left out, and a field that is not declared is refused."""

    model_config = ConfigDict(strict=True)

    # Options that we lack, each with the value at which it asks for nothing.
    NEUTRAL: ClassVar[dict[str, object]] = {}

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        given = {
            name: value
            for name, value in body.items()
            if value is not None and value != cls.NEUTRAL.get(name)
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
    try:
        parsed = orjson.loads(body)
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
