"""What a job computes for its rows, a window of them at a time. Only this module runs a task."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from onnxruntime_ep_amx.jobs.file_rows import input_files
from onnxruntime_ep_amx.jobs.formats import Quoting
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.results import Scored, with_short_scores
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.stored.folder import OWN_FILES, StrPath
from onnxruntime_ep_amx.tasks import load_task
from onnxruntime_ep_amx.tasks.base.columns import without_failed
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import one_ahead
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.encoding import Encoded, TextError

# A window is what an interrupted job computes again: one batch of a model this large. A smaller
# model gets more, so that it spends no more of its time on saving them.
_LARGE_MODEL_BYTES = 1 << 30
_MOST_BATCHES_PER_WINDOW = 8


@dataclass(frozen=True)
class Scoring:
    """All that a row's result depends on, besides its texts. Ray's workers are sent one."""

    task: type[AnyTask]
    folder: Path
    settings: Settings
    options: TaskOptions
    query: str | None = None  # For all rows, if the task takes one.

    @classmethod
    def of(
        cls,
        name: str,
        model: StrPath,
        revision: str | None = None,
        query: str | None = None,
        **chosen: Any,
    ) -> Self:
        """`chosen` has any of the task's settings and options."""
        task = load_task(name)
        options = {key: chosen.pop(key) for key in [*chosen] if hasattr(task.OPTIONS, key)}
        settings = task.SETTINGS(**chosen)
        folder = task.locate(model, settings, revision)
        return cls(task, folder, settings, task.OPTIONS(**options), query)

    def input_spec(
        self,
        path: Path,
        columns: Sequence[str] = (),
        query_column: str | None = None,
        encoding: str = "utf-8",
        quoting: Quoting | None = None,
        header_line: int | None = None,
        sheet: str | None = None,
    ) -> InputSpec:
        """The input, with the usual names for the columns that the user did not name."""
        names, query = list(columns) or [self.task.COLUMN], self.task.QUERY
        if query and self.query is None:
            names.insert(0, query_column or query)
        elif query_column:
            query = query or "query"
            raise AmxError(
                f"--{query}-column is for a model that takes a {query}, and is given no "
                f"{query.upper()}"
            )
        lines = len(names) == 1 and not (columns or quoting or header_line)
        suffixes = self.task.SUFFIXES
        files = input_files(path, suffixes) if suffixes else []
        return InputSpec(path, names, lines, encoding, quoting, header_line, sheet, files=files)

    def open(self) -> AnyTask:
        return self.task.open(self.folder, self.settings)

    def record(self) -> dict[str, Any]:
        """As it reads from a job's record."""
        chosen = {**vars(self.options), **vars(self.settings)}
        del chosen["threads"], chosen["kv_cache_mb"]  # They change no result.
        return dict(json.loads(json.dumps({"task": self.task.NAME, "query": self.query, **chosen})))

    def default_record(self) -> dict[str, Any]:
        return Scoring(self.task, self.folder, self.task.SETTINGS(), self.task.OPTIONS()).record()

    def model_files(self) -> list[Path]:
        return [self.folder / name for name in OWN_FILES if (self.folder / name).exists()]

    def window_tokens(self) -> int:
        batches = _LARGE_MODEL_BYTES // sum(file.stat().st_size for file in self.model_files())
        return TOKEN_BUDGET * min(max(batches, 1), _MOST_BATCHES_PER_WINDOW)

    def check(self, task: AnyTask, columns: int) -> None:
        task.check_job(self.options, texts=columns + (self.query is not None))

    def has_text(self, row: Row) -> bool:
        texts = row.texts[-1:] if self.task.QUERY else row.texts
        return any(text.strip() if isinstance(text, str) else text for text in texts)

    def encode(self, task: AnyTask, rows: list[Row]) -> list[Encoded]:
        rows, query = list(filter(self.has_text, rows)), [] if self.query is None else [self.query]
        try:
            return task.encode(([*query, *row.texts] for row in rows), self.options)
        except TextError as error:
            if place := rows[error.index].place:
                raise AmxError(f"Cannot score {place}: {error}") from error
            raise

    def score(self, task: AnyTask, rows: list[Row], encoded: list[Encoded]) -> Scored:
        done = task.compute(encoded, self.options, Keep.REPEATED)
        errors, places = done.usage.errors, [row.place for row in filter(self.has_text, rows)]
        return Scored(
            rows,
            list(map(self.has_text, rows)),
            [
                with_short_scores(it, without_failed(it, it.values(done), errors))
                for it in task.columns(self.options)
            ],
            tokens=done.usage.tokens,
            truncated=sum(row.truncated for row in encoded),
            spelling_special=sum(row.spells_special for row in encoded),
            errors=[": ".join(filter(None, (places[at], errors[at]))) for at in sorted(errors)],
        )


def score_here(scoring: Scoring, task: AnyTask, windows: Iterable[list[Row]]) -> Iterator[Scored]:
    """Encodes each window while the one before it runs."""
    for rows, encoded in one_ahead(partial(scoring.encode, task), windows):
        if rows:
            yield scoring.score(task, rows, encoded)
