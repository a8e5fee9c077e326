"""The limits on a connection, which an ASGI application cannot see, and uvicorn does not set."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onnxruntime_ep_amx.serving import limits


class Connection(HttpToolsProtocol):
    """Is closed when its client takes too long to send a header, or to read."""

    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._next_header, self._reading = _Deadline(transport), _Deadline(transport)
        self._next_header.start(limits.CLIENT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_header.stop()
        self._reading.stop()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)  # Unless the parser finds more than a header in it.
        super().data_received(data)
        if self._header_bytes > limits.MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The header is larger than {limits.MAX_HEADER_BYTES:,} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._is_idle:
            self._next_header.start(limits.CLIENT_SECONDS)

    def on_headers_complete(self) -> None:
        self._next_header.stop()
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_idle:  # uvicorn's own timer stops at any byte, and never starts again.
            self._next_header.start(self.timeout_keep_alive + limits.CLIENT_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading.start(limits.CLIENT_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._reading.stop()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete


class _Deadline:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._timer: asyncio.TimerHandle | None = None

    def start(self, seconds: float) -> None:
        self.stop()
        # close() would wait until the client has read what is left.
        self._timer = asyncio.get_running_loop().call_later(seconds, self._transport.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
