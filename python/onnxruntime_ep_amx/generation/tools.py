"""The functions that a reply may call, and the ways in which models write a call."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxruntime_ep_amx.generation.schemas import Json, bounded_copy, read_schema
from onnxruntime_ep_amx.messages import AmxError

_NAME = re.compile(r"[\w.:/-]{1,128}")


class ToolCall(NamedTuple):
    name: str
    arguments: Json


class CallFormat(NamedTuple):
    """A call is `{"name": ..., KEY: ...}`, maybe after a token, or on a line between two."""

    key: str = "arguments"
    opening: int | None = None
    closing: int | None = None  # Without one, a call is the whole answer.

    def head(self, name: str) -> str:
        """What stands before the arguments."""
        return f'{self.tail[1:]}{{"name": "{name}", "{self.key}": '

    @property
    def tail(self) -> str:
        return "}" if self.closing is None else "}\n"


class Tools(NamedTuple):
    declared: list[Json]  # In OpenAI's form, which is what templates take.
    parameters: dict[str, Json]  # The schema of each that may be called.
    is_required: bool
    is_parallel: bool


def read_tools(given: object, choice: object = "auto", *, parallel: bool = True) -> Tools | None:
    """None if nothing can be called. `choice` is OpenAI's `tool_choice`, or a tool's name."""
    if choice == "none" or (not given and choice == "auto"):
        return None
    if not given:
        raise AmxError("tool_choice asks for a call, and there are no tools")
    if not isinstance(listed := bounded_copy(given, "tools"), list):
        raise AmxError("tools must be a list")
    functions = {function["name"]: function for function in map(_function, listed)}
    if len(functions) < len(listed):
        raise AmxError("Two tools have the same name")
    is_named = isinstance(choice, str) and choice not in ("auto", "required")
    if is_named:
        choice = {"type": "function", "function": {"name": choice}}
    names, is_required, is_one = _chosen(choice, list(functions))
    if unknown := [name for name in names if name not in functions]:
        raise AmxError(f"tool_choice names {unknown[0]!r}, which is none of the tools")
    return Tools(
        [{"type": "function", "function": function} for function in functions.values()],
        {name: _parameters(functions[name]) for name in names},
        is_required,
        parallel and not is_one,
    )


def _function(tool: object) -> Json:
    if isinstance(tool, dict) and (kind := tool.get("type", "function")) != "function":
        raise AmxError(f"A tool of the type {kind!r:.40} is not supported, only functions")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (function and isinstance(name, str) and _NAME.fullmatch(name)):
        raise AmxError(
            "Each of the tools must be a function with a name of up to 128 letters, digits and "
            f"_ . : / -, and one is {tool!r:.80}"
        )
    return dict(function)


def _chosen(choice: Any, every: list[str]) -> tuple[list[str], bool, bool]:
    """Which may be called, whether one must be, and whether only once."""
    match choice:
        case "auto" | "required":
            return every, choice == "required", False
        case {"type": "function"}:
            return [_function(dict(choice))["name"]], True, True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools}}:
            return [_function(tool)["name"] for tool in tools], mode == "required", False
    raise AmxError(
        f'tool_choice must be "auto", "none", "required", a function or allowed_tools, not '
        f"{choice!r:.80}"
    )


def _parameters(function: Mapping[str, Any]) -> Json:
    name = f"The schema of the tool {function['name']}"
    schema = read_schema(function.get("parameters") or {"properties": {}}, name)
    if schema.setdefault("type", "object") != "object":
        raise AmxError(f"{name} must describe an object")
    return schema
