"""What the server accepts, and how it says no."""

import traceback
from dataclasses import dataclass
from http import HTTPStatus

from onnxruntime_ep_amx.messages import AmxError, RunError, log
from onnxruntime_ep_amx.running.resources import memory_limit

MAX_NESTING = 32
MAX_HEADER_BYTES = 1 << 16
CLIENT_SECONDS = 30  # To send a header, to send a body, and to take the next piece of a reply.
SHUTDOWN_SECONDS = 25  # Kubernetes kills after 30.
MAX_STOP_CHARACTERS = 512  # They are searched for at every token.
# A grammar's lexer grows as it is used: by 4 states for each character of a string that has a
# maxLength, and far more slowly otherwise.
MAX_LEXER_STATES = 1 << 15
MAX_LABEL_BYTES = 8192  # A text and all its labels run at once.
# An instruction, or a query in a template, is read again for each text, however small the body.
REPEATED_BODIES = 8


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int = 4 << 20
    max_texts: int = 2048
    max_requests: int = 256
    # A token takes up to some 128 bytes, so each of these may take an eighth of our memory.
    max_queued_tokens: int = min(1 << 20, memory_limit() // 8 // 128)
    max_queued_bytes: int = min(1 << 30, memory_limit() // 8)
    max_replies: int = 16
    batch_tokens: int = 512

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise AmxError(f"{name} must be at least 1, not {value}")


class Refusal(Exception):
    """An error with a status of its own. An `AmxError` is a 422, and a `RunError` a 424.

    `code` is what a client acts on, such as OpenAI's `context_length_exceeded`.
    """

    def __init__(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def as_refusal(error: Exception) -> Refusal:
    """What the client is told. The server's own faults are logged too."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, RunError):
        log.error(error)
        return Refusal(HTTPStatus.FAILED_DEPENDENCY, str(error))
    if isinstance(error, AmxError):
        return Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
    # Without its message, which may quote a client's text.
    log.error(f"{type(error).__name__} in\n{''.join(traceback.format_tb(error.__traceback__))}")
    return Refusal(HTTPStatus.INTERNAL_SERVER_ERROR, "The server failed: its log says where")


def too_large(message: str) -> Refusal:
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def overloaded(message: str) -> Refusal:
    return Refusal(HTTPStatus.TOO_MANY_REQUESTS, f"The server is overloaded: {message}")
