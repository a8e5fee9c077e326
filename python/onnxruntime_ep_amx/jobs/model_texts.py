"""What a model is given for a cell."""

import json
from typing import Any

from onnxruntime_ep_amx.jobs.cells import as_json, as_text, is_missing
from onnxruntime_ep_amx.jobs.rows import BadLine, Text


def as_model_text(cell: Any, place: str, key: str) -> Text:
    """A number is its spelling. A list or an object is never scored as its spelling."""
    if is_missing(cell) or cell == []:
        return ""
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeError:
            raise BadLine(f"{key!r} in {place} holds bytes that are not UTF-8 text") from None
    if isinstance(cell, dict):
        raise BadLine(
            f"{key!r} in {place} is an object, not a text. From pandas, save a table with "
            'to_json(orient="records", lines=True)'
        )
    if isinstance(cell, list):
        if all(map(_is_message, cell)):
            return list(json.loads(as_json(cell)))  # A template knows only JSON's values.
        raise BadLine(
            f"{key!r} in {place} is a list, and neither a text nor a conversation, whose messages "
            "each have a role and a content"
        )
    return as_text(cell) or ""


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and isinstance(item.get("role"), str)
        and (isinstance(item.get("content"), str | list) or bool(item.get("tool_calls")))
    )
