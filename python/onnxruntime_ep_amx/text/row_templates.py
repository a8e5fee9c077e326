"""A prompt whose placeholders name columns. Braces around a quotation mark are JSON, and stay."""

import re
from collections.abc import Mapping

from onnxruntime_ep_amx.messages import AmxError

_PLACEHOLDER = re.compile(r"""\{([^{}"'\n]+)\}""")


def placeholders(template: str) -> list[str]:
    if names := list(dict.fromkeys(_PLACEHOLDER.findall(template))):
        return names
    raise AmxError("The template names no column: write one in braces, as in {text}")


def filled(template: str, cells: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda match: cells[match[1]], template)
