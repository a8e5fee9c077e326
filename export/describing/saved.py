"""What a description is made from: a saved model, and the choices of the user who exports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_json
from onnxruntime_ep_amx.stored.manifest import Side
from onnxruntime_ep_amx.stored.validation import has_type

PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A checkpoint, or the files beside another exporter's graph."""

    sources: tuple[Source, ...]  # An adapter, and then its base.
    config: Mapping[str, Any]
    causal: bool
    tags: bool = False  # Whether its head labels each token.
    token_limit: int
    hidden: int
    logits: int | None  # How many a head of its own gives. None if it has no such head.
    pooled: bool = False  # Whether a graph already gives one vector for each text.

    @property
    def name(self) -> str:
        return self.sources[0].name

    def holder(self, *names: str) -> Source | None:
        """The first source with one of these files: an adapter's own come before its base's."""
        holders = (s for s in self.sources if any((s.folder / name).is_file() for name in names))
        return next(holders, None)


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Arguments of `export_model`. None leaves the choice to the checkpoint."""

    task: Any = None
    labels: Mapping[str, str] | None = None
    label_names: Sequence[str] | None = None
    problem_type: str | None = None
    template: str | None = None
    max_tokens: int | None = None
    truncation_side: Any = None
    head_bias: bool | None = None

    def __post_init__(self) -> None:
        allowed = {
            "task": ("classify", "rerank", "embed", "tag", "generate"),
            "problem_type": PROBLEM_TYPES,
            "truncation_side": get_args(Side),
        }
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
        if tokens is not None and (not isinstance(tokens, int) or tokens < 1):
            raise AmxError(f"max_tokens must be at least 1, not {tokens!r}")


@dataclass
class Notes:
    """What is said when the export is done."""

    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Settings:
    """A JSON object whose values are checked as they are read."""

    where: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, file: Path) -> "Settings":
        """A missing file sets nothing."""
        return cls(str(file), read_json(file) if file.is_file() else {})

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if not has_type(value, kind):
            raise self.refusal(key)
        return value

    def part(self, *keys: str) -> "Settings":
        """The first of these nested objects that is set."""
        parts = (self.get(key, dict) for key in keys)
        return Settings(self.where, next(filter(None, parts), {}))

    def allow_only(self, *keys: str) -> None:
        for key, value in self.values.items():
            if key not in keys and value is not None:
                raise self.refusal(key)

    def refusal(self, key: str) -> AmxError:
        return AmxError(f"{key} = {self.values[key]!r:.200} in {self.where} is not supported")


def _strings(values: Sequence[object]) -> bool:
    return all(isinstance(value, str) for value in values)
