"""What happens around every route: the key, the limits, a client that leaves, errors, metrics."""

import asyncio
import hashlib
import hmac
import sys
import time
from collections.abc import Awaitable
from http import HTTPStatus
from typing import Any

import orjson
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from onnxruntime_ep_amx.serving.bodies import parse_object, read_body
from onnxruntime_ep_amx.serving.events import EventStream
from onnxruntime_ep_amx.serving.hosts import AllowedHosts
from onnxruntime_ep_amx.serving.limits import Refusal, as_refusal
from onnxruntime_ep_amx.serving.routes.route import Route
from onnxruntime_ep_amx.serving.sending import PIECE_BYTES, paced
from onnxruntime_ep_amx.serving.service import Call, Service

_CLIENT_LEFT = 499  # As nginx counts it.
_ERROR_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


class Endpoint:
    """One route, as an ASGI application."""

    def __init__(
        self, route: Route, service: Service, api_key: str | None, hosts: AllowedHosts
    ) -> None:
        self._route, self._service = route, service
        self._hosts = None if api_key else hosts
        self._key = _digest(api_key.encode()) if api_key and route.needs_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, request = time.perf_counter(), Request(scope, receive)
        status = _CLIENT_LEFT
        with Call(self._service, request.path_params) as call:
            try:
                response = await self._respond(request, call)
                sending = response(scope, receive, paced(send))
                is_long = isinstance(response, EventStream) or len(response.body) > PIECE_BYTES
                await (_while_connected(sending, receive) if is_long else sending)
                status = response.status_code
            except ClientDisconnect:
                pass
        metrics, path = self._service.metrics, self._route.path
        metrics.requests.labels(path, status).inc()
        if status == HTTPStatus.OK:  # Quick refusals would make an overloaded server look fast.
            metrics.request_seconds.labels(path).observe(time.perf_counter() - start)

    async def _respond(self, request: Request, call: Call) -> Response:
        try:
            if self._hosts:
                self._hosts.check(request)
            self._check_key(request)
            if self._route.method == "POST":
                call.admit()
                await _read_into(call, request)
            answer = await _while_connected(self._route.answer(call), request.receive)
            response = answer if isinstance(answer, Response) else _json(answer)
            response.headers.update(call.headers)
            if not isinstance(response, EventStream):
                call.hold_reply(len(response.body))
            return response
        except ClientDisconnect:
            raise
        except Exception as error:
            # A name for it in this frame, which its traceback holds, would keep the body alive.
            return self._refuse(as_refusal(error))

    def _refuse(self, refusal: Refusal) -> Response:
        response = _json(self._route.error_body(refusal), self._route.status_of(refusal))
        response.headers.update(_ERROR_HEADERS.get(refusal.status, {}))
        return response

    def _check_key(self, request: Request) -> None:
        if self._key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(_digest(key.encode("latin-1")), self._key)
        if not is_right or scheme.lower() != "bearer":
            message = "The API key is missing or wrong: send it as Authorization: Bearer KEY"
            raise Refusal(HTTPStatus.UNAUTHORIZED, message)


async def _read_into(call: Call, request: Request) -> None:
    """A body counts as it arrives, and then as what it is parsed to, which may be far larger."""

    async def receive() -> Message:
        message = await request.receive()
        call.reserve_bytes(len(message.get("body", b"")))
        return message

    body = await read_body(Request(request.scope, receive), call.service.limits.max_body_bytes)
    call.body_bytes = len(body)
    call.body, size = await call.compute(_parse_and_measure, body)
    call.reserve_bytes(max(size - len(body), 0))


def _parse_and_measure(body: bytearray) -> tuple[dict[str, Any], int]:
    parsed = parse_object(body)
    return parsed, _size(parsed)


def _size(value: object) -> int:
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        return size + sum(map(_size, value)) + sum(map(_size, value.values()))
    return size + sum(map(_size, value)) if isinstance(value, list) else size


async def _while_connected(work: Awaitable[Any], receive: Receive) -> Any:
    """Cancels `work` if the client leaves, which takes its texts out of the queue."""

    async def expire_on_disconnect(scope: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watching = asyncio.create_task(expire_on_disconnect(scope))
            try:
                return await work
            finally:
                watching.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


def _digest(key: bytes) -> bytes:
    """Of one length, so that a comparison's time does not tell the key's either."""
    return hashlib.sha256(key).digest()


def _json(content: object, status: int = HTTPStatus.OK) -> Response:
    body = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, int(status), media_type="application/json")
