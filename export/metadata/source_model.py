"""The model that an export starts from, the settings in its files, and what is said of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.export.architecture import Patches
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, read_json
from onnxruntime_ep_amx.stored.validation import has_type
from onnxruntime_ep_amx.text.templates import published_task


@dataclass(frozen=True, kw_only=True)
class SourceModel:
    """A checkpoint, or the files beside another exporter's graph."""

    sources: tuple[Source, ...]  # An adapter, and then its base.
    subfolder: str = "."  # Of the transformer and its tokenizer.
    config: Mapping[str, Any]
    causal: bool
    labels_tokens: bool = False  # Whether its head gives logits for each token.
    finds_spans: bool = False  # Whether its head says where an answer starts and ends.
    token_limit: int
    hidden: int
    logits: int | None  # How many a head of its own gives. None if it has no such head.
    pooled: bool = False  # Whether a graph already gives one vector for each text.
    patches: Patches | None = None  # Of a checkpoint that takes images.
    is_static: bool = False  # Whether it is only a table, with a vector for each token.

    @property
    def name(self) -> str:
        return self.sources[0].name

    @property
    def settings(self) -> "Settings":
        return Settings(f"the {CONFIG_FILE} of {self.name}", self.config)

    @property
    def published_task(self) -> str | None:
        """That of a published model whose name it has."""
        return published_task(self.config, [source.name for source in self.sources])

    def inside(self, path: str) -> "SourceModel":
        """With the files of that subfolder."""
        first, *bases = self.sources
        return replace(self, sources=(first.inside(path), *bases), subfolder=".")

    def holder(self, *names: str) -> Source | None:
        """The first source with one of these files: an adapter's own come before its base's."""
        holders = (s for s in self.sources if any((s.folder / name).is_file() for name in names))
        return next(holders, None)


@dataclass
class Notices:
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
