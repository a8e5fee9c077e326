"""The application on a port of its own."""

import ipaddress
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.serving.connections import Connection

# Longer than common load balancers keep an idle connection, so that we never close one first.
_KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Finds a bad address before the models load. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise AmxError(f"Cannot listen on {host}, port {port}: {error}") from error
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, on_signal: Callable[[], None] | None = None) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._on_signal = on_signal

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._on_signal:
            self._on_signal()
        super().handle_exit(sig, frame)


def serve(
    app: ASGIApp,
    bound: socket.socket,
    *,
    has_key: bool,
    on_signal: Callable[[], None] | None = None,
) -> None:
    """Until SIGTERM or SIGINT, and then until all that was accepted has been answered."""
    host, port, *_ = bound.getsockname()
    if not has_key and not is_loopback(bound):
        log.warning(f"Anybody who can reach {host} may use this server: set ORT_AMX_API_KEY")
    server = Server(app, on_signal)
    # uvicorn raises the signal again once it has finished, which would make that a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    bound.listen()
    log.info(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    server.run([bound])
