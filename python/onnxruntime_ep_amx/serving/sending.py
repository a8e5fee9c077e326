"""Sends a reply no faster than its client reads, so that it counts until it has been read."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Message, Send

from onnxruntime_ep_amx.serving import limits

# An ASGI server takes one message of any size at once, and makes only the next one wait.
PIECE_BYTES = 1 << 16


def paced(send: Send) -> Send:
    """A client that takes nothing for `CLIENT_SECONDS` has as good as left."""

    async def send_in_time(message: Message) -> None:
        try:
            async with asyncio.timeout(limits.CLIENT_SECONDS):
                await send(message)
        except OSError:  # A time-out is one.
            raise ClientDisconnect from None

    async def send_in_pieces(message: Message) -> None:
        body = message.get("body", b"")
        last = max(len(body) - 1, 0) // PIECE_BYTES * PIECE_BYTES
        for start in range(0, last, PIECE_BYTES):
            await send_in_time(
                {**message, "body": body[start : start + PIECE_BYTES], "more_body": True}
            )
        await send_in_time({**message, "body": body[last:]} if last else message)

    return send_in_pieces
