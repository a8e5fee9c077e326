"""What the public classes share: a task on a named model, in whichever process uses it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import full_name, is_on_hub
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.stored.changes import Fingerprint, fingerprint
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, StrPath
from onnxruntime_ep_amx.tasks.base.columns import (
    Column,
    Kind,
    Values,
    find_kind,
    named_apart,
    replaces_text,
    without_failed,
)
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Computation
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Input, special_tokens_warning

Batch = Mapping[str, NDArray[Any]]
TaskT = TypeVar("TaskT", bound=AnyTask)


class _Opened(NamedTuple):
    task: AnyTask
    process: int
    folder: Path
    export: Fingerprint | None  # Which one the folder held.


class Pipeline(Generic[TaskT]):
    TASK: ClassVar[type[AnyTask]]

    def __init__(
        self,
        model: StrPath,
        *,
        revision: str | None = None,
        threads: int | None = None,
        max_tokens: int | None = None,
        special_tokens: bool = False,
        kv_cache_mb: float | None = None,
        **settings: Any,
    ) -> None:
        """
        Args:
            model: An exported folder, or else a checkpoint's folder or hub name, which is exported
                into the cache on its first use.
            revision: A hub model's branch, tag or commit. Left out, the one that was first used.
            threads: Left out, the CPUs that this process may use.
            max_tokens: Where texts are cut. Left out, the export's.
            special_tokens: Lets texts that you have formatted yourself spell special tokens.
            kv_cache_mb: The most memory in which a causal model keeps the starts of texts for later
                calls. 0 turns that off. Left out, a quarter of the process's limit, up to 2,048.
            settings: The task's own, if it has any.
        """
        if unknown := [name for name in settings if not hasattr(self.TASK.SETTINGS, name)]:
            raise TypeError(f"{type(self).__name__} takes no {' and no '.join(unknown)}")
        self._name = full_name(model)
        self._settings: Settings = self.TASK.SETTINGS(
            threads=threads,
            max_tokens=max_tokens,
            special_tokens=special_tokens,
            kv_cache_mb=kv_cache_mb,
            **settings,
        )
        self._said_in_job: set[str] = set()
        self._opened: _Opened | None = self._open(self._folder(revision))
        self._commit = self.revision if is_on_hub(self._name) else None

    @property
    def revision(self) -> str | None:
        """The commit that the model was exported from, if it came from the hub."""
        return self._model.manifest.revision

    @property
    def labels(self) -> list[str]:
        """In the order of the logits. An embedder has none."""
        return list(self._task.labels)

    @property
    def max_tokens(self) -> int:
        return self._task.max_tokens

    @property
    def back_end(self) -> str:
        return self._model.back_end

    def __call__(self, batch: Batch, column: str | None = None, **options: Any) -> Batch:
        """For Ray Data's `map_batches`: adds the columns that the task's command adds to a file."""
        task = self._task
        names = [options.pop(f"{task.QUERY}_column", task.QUERY)] if task.QUERY else []
        chosen = task.OPTIONS(**options)
        names += task.input_columns(chosen, task.COLUMN if column is None else column)
        columns = named_apart(task.columns(chosen), batch)
        inputs = zip(*(self._listed(batch[name]) for name in names), strict=True)
        done = self._compute(inputs, chosen, in_job=True)
        if replaces_text(columns):
            batch = {name: cells for name, cells in batch.items() if name != names[-1]}
        if (at := find_kind(columns, Kind.ROW)) is not None:
            rows = np.array(columns.pop(at).values(done), int)  # They count only within the batch.
            batch = {name: np.asarray(cells)[rows] for name, cells in batch.items()}
        added = ((column.name, _batch_values(column, done)) for column in columns)
        return {
            **batch,
            **{name: np.fromiter(it, object) if isinstance(it, list) else it for name, it in added},
        }

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} {self._name!r}: {self._gives()}, "
            f"up to {self.max_tokens} tokens, on {self.back_end}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model's name, its commit and the settings, and no weights."""
        return vars(self) | {"_opened": None, "_said_in_job": set()}

    @property
    def _task(self) -> TaskT:
        """A copy opens it on its first use: a pool would hang on an error while it unpickles."""
        opened = self._opened
        if opened is None:
            opened = self._opened = self._open(self._folder(self._commit))
        elif opened.process != os.getpid():
            # A forked child lacks the session's threads, and may find their locks taken. It opens
            # its own, unless the folder no longer holds the parent's model.
            is_there = fingerprint(opened.folder / CONFIG_FILE) == opened.export
            opened = self._open(opened.folder) if is_there else opened._replace(process=os.getpid())
            self._opened = opened
        return cast(TaskT, opened.task)

    @property
    def _model(self) -> Model:
        return self._task.model

    def _folder(self, revision: str | None) -> Path:
        return self.TASK.locate(self._name, self._settings, revision)

    def _open(self, folder: Path) -> _Opened:
        export = fingerprint(folder / CONFIG_FILE)
        return _Opened(self.TASK.open(folder, self._settings), os.getpid(), folder, export)

    @staticmethod
    def _listed(items: Any) -> Iterable[Any]:
        return listed(items)

    def _gives(self) -> str:
        return f"{len(self.labels)} labels" if self.labels else f"{self._task.width} dimensions"

    def _compute(
        self, inputs: Iterable[Input], options: TaskOptions, *, in_job: bool = False
    ) -> Computation[Any]:
        """A call gives each warning once, and so does a job, which calls for every batch."""
        encoded = self._task.encode(inputs, options)
        warnings, total = {}, len(encoded)
        if spelling := sum(row.spells_special for row in encoded):
            warnings["special"] = special_tokens_warning(spelling, total)
        if cut := sum(row.truncated for row in encoded):
            limit = self._task.cut_at(options)
            warnings["cut"] = f"{cut} of {total} texts were truncated to {limit} tokens"
        for kind, warning in warnings.items():
            if not in_job:
                log.warning(warning)
            elif kind not in self._said_in_job:
                self._said_in_job.add(kind)
                log.warning(f"In one batch, and maybe in later ones: {warning}")
        return self._task.compute(encoded, options)


def _batch_values(column: Column, done: Computation[Any]) -> Values:
    """Floats keep their type from batch to batch, and so their filling where an input failed."""
    values = column.values(done)
    are_floats = isinstance(values, np.ndarray) and values.dtype.kind == "f"
    return values if are_floats else without_failed(column, values, done.usage.errors)


def listed(items: Iterable[Any]) -> list[Any]:
    """A lone string is one text, and a lone conversation too."""
    if isinstance(items, str) or is_conversation(items):
        return [items]
    if isinstance(items, Mapping) or hasattr(items, "columns"):  # Both iterate over their names.
        raise AmxError(f'Give the texts, as in table["text"], not a whole {type(items).__name__}')
    # Arrow and pandas hand a conversation over as an array.
    return [item.tolist() if isinstance(item, np.ndarray) else item for item in items]
