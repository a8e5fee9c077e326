"""A reply that is sent as it is made, in server-sent events."""

from collections.abc import AsyncIterator, Callable

import orjson
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from onnxruntime_ep_amx.serving import limits

# JSON may hold these as they are, and a client that uses `splitlines` takes them for line breaks.
_ESCAPES = {each.encode(): b"\\u%04x" % ord(each) for each in "\x85\u2028\u2029"}


class EventStream(Response):
    """It ends with [DONE], or else with an error, whose status it then takes for the metrics."""

    def __init__(
        self, events: AsyncIterator[object], error_body: Callable[[limits.Refusal], object]
    ) -> None:
        self._events, self._error_body = events, error_body
        self.status_code, self.media_type = 200, "text/event-stream"
        # The second keeps nginx from holding events back.
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, _scope: Scope, _receive: Receive, send: Send) -> None:
        async def send_event(data: bytes, *, is_last: bool = False) -> None:
            for character, escape in _ESCAPES.items():
                data = data.replace(character, escape)
            event = b"data: %s\n\n" % data
            await send({"type": "http.response.body", "body": event, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b"[DONE]"
        try:
            async for event in self._events:
                await send_event(orjson.dumps(event))
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = limits.as_refusal(error)
            self.status_code, last = int(refusal.status), orjson.dumps(self._error_body(refusal))
        await send_event(last, is_last=True)
