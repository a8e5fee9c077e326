"""The values of a config, each checked as it is read. A bad one is refused by name."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from onnxruntime_ep_amx.messages import AmxError

T = TypeVar("T")


class Config:
    """A `default` is what transformers assumes where the config is silent or null."""

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.stored = stored

    def get(self, key: str, default: Any = None) -> Any:
        value = self.stored.get(key)
        return default if value is None else value

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**24
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise AmxError(
                f"The config's {key} must be an integer from {least} to {most}, not {value!r}"
            )
        return value

    def sides(self, key: str, default: int) -> list[int]:
        """A height and a width, or one number for both."""
        value = self.get(key, default)
        pair = value if isinstance(value, list) and len(value) == 2 else [value, value]
        return [Config({key: side}).size(key) for side in pair]

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise AmxError(f"The config's {key} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, default))

    def is_null(self, key: str) -> bool:
        """For the few settings that null turns off, and silence does not."""
        return key in self.stored and self.stored[key] is None

    def section(self, key: str) -> dict[str, Any]:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise AmxError(f"The config's {key} must be an object, not {value!r}")
        return value

    def listed(self, key: str) -> list[Any]:
        value = self.get(key)
        return value if isinstance(value, list) else [value] if value else []

    def choice(self, key: str, choices: Mapping[str, T], default: str) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise AmxError(
                f"The config's {key} is not supported: {value}. These are: {', '.join(choices)}"
            )
        return choices[value]

    def only(self, **implemented: object) -> None:
        """Refuse a setting that has any other value than the one that we implement."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise AmxError(f"The config's {key} is not supported: {self.stored[key]}")
