"""What the user of an export chooses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import Side

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Arguments of `export_model`. None leaves the choice to the checkpoint."""

    task: str | None = None
    labels: Mapping[str, str] | None = None
    label_names: Sequence[str] | None = None
    problem_type: str | None = None
    template: str | None = None
    max_tokens: int | None = None
    truncation_side: Any = None
    head_bias: bool | None = None
    adapter: str | None = None

    def __post_init__(self) -> None:
        allowed = {"problem_type": PROBLEM_TYPES, "truncation_side": get_args(Side)}
        for name, values in allowed.items():
            if (value := getattr(self, name)) not in (None, *values):
                raise AmxError(f"The {name} must be one of {', '.join(values)}, not {value!r}")
        labels, names, tokens = self.labels, self.label_names, self.max_tokens
        if labels and not (isinstance(labels, Mapping) and _strings([*labels, *labels.values()])):
            raise AmxError(f"Labels must map each label's name to its token, as strings: {labels}")
        if names is not None and not (isinstance(names, list | tuple) and _strings(names)):
            raise AmxError(f"label_names must be a list of strings, not {names!r}")
        if not isinstance(self.template, str | None):
            raise AmxError(f"A template must be a string, not {type(self.template).__name__}")
        if not isinstance(self.adapter, str | None):
            raise AmxError(f"adapter must be a name, not {self.adapter!r}")
        if tokens is not None and (not isinstance(tokens, int) or tokens < 1):
            raise AmxError(f"max_tokens must be at least 1, not {tokens!r}")


def _strings(values: Sequence[object]) -> bool:
    return all(isinstance(value, str) for value in values)
