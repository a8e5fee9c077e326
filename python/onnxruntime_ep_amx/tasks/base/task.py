"""A task: what stands between a caller's inputs and a model's rows, and its outputs and results."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.batching import BatchCost
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import LOGITS, Model, Output, Outputs
from onnxruntime_ep_amx.stored.folder import StrPath, read_manifest
from onnxruntime_ep_amx.stored.manifest import Manifest, Side
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.tasks.base.columns import Column
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Computation, ResultsT, Rounds, Usage
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input, LastQuery

OptionsT = TypeVar("OptionsT", bound=TaskOptions)

_WARM_UP_TOKENS = 16


class Task(ABC, Generic[OptionsT, ResultsT]):
    """Many threads may use one, and several may share a model."""

    NAME: ClassVar[str]
    OTHER_EXPORTS: ClassVar[tuple[str, ...]] = ()  # The tasks whose folders it can run too.
    SETTINGS: ClassVar[type[Settings]] = Settings
    OPTIONS: ClassVar[type[TaskOptions]] = TaskOptions
    MODEL: ClassVar[type[Model]] = Model
    OUTPUT: ClassVar[Output] = LOGITS
    # Whether `rounds` works through large outputs, and counts what it keeps of them in `Usage`.
    DIGESTS_OUTPUTS: ClassVar[bool] = False
    COLUMN: ClassVar[str] = "text"  # The usual name of an input's last text,
    QUERY: ClassVar[str | None] = None  # and of one before it, which many inputs may share.
    SUFFIXES: ClassVar[tuple[str, ...]] = ()  # If an input is a file: which to take from a folder.

    labels: Sequence[str] = ()
    least_tokens = 0  # What an input has, however short its spelling in a table.
    extra_tokens = 0  # About how many `run` computes for each row, beside the row's own.
    rows_per_input = 1  # Where each input takes the same number.
    window_rows = sys.maxsize  # The most that a job computes between two saves.
    change_since_job_2: str | None = None  # Why jobs with an older record got other results.

    def __init__(self, model: Model, settings: Settings, manifest: Manifest | None = None) -> None:
        """`manifest` is what the task follows, if not the model's."""
        self.model, self.width = model, model.width
        self.manifest = manifest or replace(model.manifest, max_tokens=model.max_tokens)
        self.max_tokens = self.manifest.max_tokens
        if TASKS[self.NAME].forms:
            self.encoder = Encoder(model.tokenizer, self.manifest)

    @classmethod
    def locate(cls, model: StrPath, settings: Settings, revision: str | None = None) -> Path:
        return exported_folder(model, cls.NAME, revision)

    @classmethod
    def input_columns(cls, options: OptionsT, column: str) -> list[str]:
        """A table's columns that make an input, after any query's. `column` is the caller's."""
        return [column]

    @classmethod
    def check_export(cls, folder: Path, manifest: Manifest, settings: Settings) -> None:
        if manifest.task not in (cls.NAME, *cls.OTHER_EXPORTS):
            raise AmxError(
                f"{folder} was exported to {manifest.task}, not to {cls.NAME}: "
                f"export it with --task {cls.NAME}"
            )

    @classmethod
    def output_of(cls, manifest: Manifest) -> Output:
        return cls.OUTPUT

    @classmethod
    def variant(cls, manifest: Manifest) -> "type[AnyTask]":
        """The class that does this task with such a folder."""
        return cls

    @classmethod
    def open(cls, folder: Path, settings: Settings, *, shares_cores: bool = False) -> "AnyTask":
        manifest = read_manifest(folder)
        if (variant := cls.variant(manifest)) is not cls:
            return variant.open(folder, settings, shares_cores=shares_cores)
        cls.check_export(folder, manifest, settings)
        model = cls.MODEL(
            folder,
            cls.output_of(manifest),
            threads=settings.threads,
            max_tokens=settings.max_tokens,
            special_tokens=settings.special_tokens,
            kv_cache_mb=settings.kv_cache_mb,
            shares_cores=shares_cores,
        )
        return cls(model, settings)

    def encode(
        self, inputs: Iterable[Input], options: OptionsT, query: LastQuery | None = None
    ) -> list[Encoded]:
        """One for each input. A `TextError` says which is bad."""
        return self.encoder.encode(inputs, options.instruction, options.prompt_name, query)

    def cut_at(self, options: OptionsT) -> int:
        """The most tokens that `encode` leaves of an input."""
        return self.max_tokens

    def cutting_at(self, max_tokens: int, side: Side) -> Self:
        """A copy to encode with, for a caller who wants texts cut in another way."""
        other = copy.copy(self)
        other.encoder = self.encoder.varied(max_tokens=max_tokens, truncation_side=side)
        return other

    @abstractmethod
    def rounds(
        self, inputs: Sequence[Encoded], options: OptionsT, usage: Usage
    ) -> Rounds[ResultsT]:
        """Yields the rows to run, and makes the inputs' results of their outputs."""

    @abstractmethod
    def columns(self, options: OptionsT) -> list[Column]: ...

    def is_windowed(self, options: OptionsT) -> bool:
        """Whether an input is read to its end, and so makes work for `rounds` without bound."""
        return False

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Outputs:
        """The rows may be those of several callers."""
        return self.model.run(rows, keep)

    def batch_cost(self) -> BatchCost:
        return self.model.batch_cost(self.extra_tokens)

    def check_job(self, options: OptionsT, texts: int) -> None:
        """Raises now what every row of so many texts would raise, without running the model."""
        self.encode([["a"] * texts], options)

    def warm_up(self) -> None:
        """Maps the weights and computes a template's fixed start, with no large batch's memory."""
        ids = self.encoder.fixed_start() + [0] * _WARM_UP_TOKENS
        self.run([Encoded(ids[: self.max_tokens])], Keep.REPEATED)

    def start(self, inputs: Sequence[Encoded], options: OptionsT) -> Computation[ResultsT]:
        usage = Usage(errors={index: row.error for index, row in enumerate(inputs) if row.error})
        return Computation(inputs, self.rounds(inputs, options, usage), usage)

    def compute(
        self, inputs: Sequence[Encoded], options: OptionsT, keep: Keep | None = None
    ) -> Computation[ResultsT]:
        """All the rounds, on this thread."""
        computation = self.start(inputs, options)
        rows = computation.advance()
        while rows is not None:
            rows = computation.advance(self.run(rows, keep))
        return computation


AnyTask = Task[Any, Any]
