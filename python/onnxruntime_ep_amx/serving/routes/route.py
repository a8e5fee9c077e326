"""What is known of a route: how to answer it, and how to describe it."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Literal

from onnxruntime_ep_amx.serving.bodies import Fields
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.service import Call

# A client that can only be given a URL names its model there.
_MODEL_PREFIX = "/models/{served_model:path}"

# OpenAI and Cohere have no 422 or 424. Their clients give up on a 400, and try a 500 again.
PLAIN_STATUSES = {
    HTTPStatus.UNPROCESSABLE_ENTITY: HTTPStatus.BAD_REQUEST,
    HTTPStatus.FAILED_DEPENDENCY: HTTPStatus.INTERNAL_SERVER_ERROR,
}


@dataclass(frozen=True)
class Route:
    """The docstring of `answer` and the return type of `error_body` go into /openapi.json."""

    method: Literal["GET", "POST"]
    path: str
    answer: Callable[[Call], Awaitable[Any]]  # Gives a Response, or else what to send as JSON.
    error_body: Callable[[Refusal], object]
    reply: Any = Any  # The type of its JSON, or `str` for plain text.
    bodies: tuple[type[Fields], ...] = ()  # A request has the fields of one of these.
    statuses: Mapping[HTTPStatus, HTTPStatus] = field(default_factory=dict)
    needs_key: bool = True
    takes_prefix: bool = True

    @property
    def prefixed_path(self) -> str | None:
        return (_MODEL_PREFIX + self.path).removesuffix("/") if self.takes_prefix else None

    def status_of(self, refusal: Refusal) -> HTTPStatus:
        return self.statuses.get(refusal.status, refusal.status)
