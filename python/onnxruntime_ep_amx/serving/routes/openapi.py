"""/openapi.json, from the classes that read the requests."""

import inspect
import operator
import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from onnxruntime_ep_amx.serving.routes.route import Route

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+):path\}")
_MODE: JsonSchemaMode = "validation"


def describe(routes: Sequence[Route], version: str) -> Json:
    types = [(kind, _MODE, TypeAdapter(kind)) for route in routes for kind in _types(route)]
    schemas, shared = TypeAdapter.json_schemas(types, ref_template="#/components/schemas/{model}")
    paths: dict[str, Json] = {}
    for route in routes:
        operation = _operation(route, *(schemas[kind, _MODE] for kind in _types(route)))
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "onnxruntime-ep-amx", "version": version},
        "servers": [{"url": "."}],  # Beside this document, wherever the application is mounted.
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _types(route: Route) -> list[Any]:
    """Those of its reply, its errors and its body, if it has one."""
    body = [reduce(operator.or_, route.bodies)] if route.bodies else []
    return [route.reply, get_type_hints(route.error_body)["return"], *body]


def _operation(route: Route, reply: Json, error: Json, body: Json | None = None) -> Json:
    content = {"text/plain" if route.reply is str else "application/json": {"schema": reply}}
    if any("stream" in each.model_fields for each in route.bodies):
        content["text/event-stream"] = {"schema": {"type": "string"}}
    operation: Json = {
        "summary": (inspect.getdoc(route.answer) or route.path).partition("\n")[0],
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ],
        "responses": {
            "200": {"description": "The result", "content": content},
            "default": {"description": "An error", "content": _as_json(error)},
        },
        "security": [{"key": []}, {}] if route.needs_key else [],  # A server may have no key.
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _as_json(body)}
    return operation


def _as_json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}
