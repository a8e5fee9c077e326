"""All the routes, and what is told about them."""

from functools import cache
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.routes import (
    cohere,
    completions,
    openai,
    openapi,
    status,
    tei,
    tokens,
)
from onnxruntime_ep_amx.serving.routes.route import Route
from onnxruntime_ep_amx.serving.service import Call


async def specification(_call: Call) -> object:
    """This document."""
    return _specification()


@cache
def _specification() -> object:
    return openapi.describe(ROUTES, status.VERSION)


async def no_such_route(request: Request, error: Any) -> Response:
    """In the form of the API that the client seems to speak."""
    path = request.url.path
    guess = openai.error_body if "/v1/" in path else tei.error_body
    error_body = next((it.error_body for it in ROUTES if path.endswith(it.path)), guess)
    listed = ", ".join(f"{route.method} {route.path.replace(':path', '')}" for route in ROUTES)
    body = error_body(Refusal(error.status_code, f"{error.detail}. The routes are {listed}"))
    return JSONResponse(body, error.status_code, error.headers)


ROUTES: list[Route] = [
    *status.ROUTES,
    Route("GET", "/openapi.json", specification, tei.error_body, dict[str, Any]),
    *openai.ROUTES,
    *completions.ROUTES,
    *cohere.ROUTES,
    *tokens.ROUTES,
    *tei.ROUTES,  # Last: after a model's name, which may hold slashes, "/" matches any path.
]
