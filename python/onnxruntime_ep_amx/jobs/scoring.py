"""What a job computes for its rows, a window of them at a time. Only this module runs a model."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from onnxruntime_ep_amx.jobs.formats import Quoting
from onnxruntime_ep_amx.jobs.results import Column, Extras, Outputs, Scored, result_columns
from onnxruntime_ep_amx.jobs.rows import Row, Text
from onnxruntime_ep_amx.jobs.source import Source
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.kv_cache import DEFAULT_MB, Keep
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.tagger import Tagger, model_class
from onnxruntime_ep_amx.stored.folder import OWN_FILES
from onnxruntime_ep_amx.text.encoding import Encoded, TextError

# A window is what an interrupted job computes again: one batch of a model this large. A smaller
# model gets more, so that it spends no more of its time on saving them.
_LARGE_MODEL_BYTES = 1 << 30
_MOST_BATCHES_PER_WINDOW = 8


@dataclass(frozen=True)
class Scoring:
    """All that a row's result depends on, besides its texts."""

    task: str
    folder: Path
    max_tokens: int | None = None
    instruction: str | None = None
    dimensions: int | None = None
    query: str | None = None
    special_tokens: bool = False
    prompt_name: str | None = None
    normalize: bool = True
    raw: bool = False
    extras: Extras = field(default_factory=Extras)
    template: str | None = None
    labels: tuple[tuple[str, str], ...] | None = None  # Each spelling, after its label's name.
    kv_cache_mb: float | None = None  # This one changes no result.

    @property
    def column(self) -> str:
        return "document" if self.task == "rerank" else "text"

    def source(
        self,
        path: Path,
        columns: Sequence[str],
        query_column: str | None,
        encoding: str,
        quoting: Quoting | None = None,
        header_line: int | None = None,
        sheet: str | None = None,
    ) -> Source:
        """The input, with the usual names for the columns that the user did not name."""
        names = list(columns) or [self.column]
        if self.task == "rerank" and self.query is None:
            names.insert(0, query_column or "query")
        elif query_column:
            raise AmxError("--query-column is for a reranker that is given no QUERY")
        lines = len(names) == 1 and not (columns or quoting or header_line)
        return Source(path, names, lines, encoding, quoting, header_line, sheet)

    def open(self, threads: int | None) -> Model:
        spellings: dict[str, list[str]] = {}
        for name, spelling in self.labels or ():
            spellings.setdefault(name, []).append(spelling)
        return model_class(self.task)(
            self.folder,
            self.task,
            threads,
            self.max_tokens,
            self.special_tokens,
            DEFAULT_MB if self.kv_cache_mb is None else self.kv_cache_mb,
            template=self.template,
            labels=spellings or None,
        )

    def model_files(self) -> list[Path]:
        return [self.folder / name for name in OWN_FILES if (self.folder / name).exists()]

    def window_tokens(self) -> int:
        batches = _LARGE_MODEL_BYTES // sum(file.stat().st_size for file in self.model_files())
        return TOKEN_BUDGET * min(max(batches, 1), _MOST_BATCHES_PER_WINDOW)

    def check(self, model: Model, texts: int) -> None:
        """Raises now what every row would raise later, without running the model."""
        self.encode(model, [Row(["a"] * texts)])
        self.score(model, [], [])
        extras = self.extras
        shows_all = extras.ranks or extras.scores or extras.logits
        is_independent = model.manifest.score_function != "softmax" and len(model.labels) > 1
        if self.task == "classify" and is_independent and not shows_all:
            log.warning(
                "This model scores each of its labels on its own, and only the best is written: "
                "add --threshold 0.5, --top-k N or --scores for the others"
            )

    def columns(self, model: Model, beside: Iterable[str] = ()) -> list[Column]:
        return result_columns(self.task, model.labels, self.extras, beside)

    def inputs(self, row: Row) -> Sequence[Text]:
        return row.texts if self.query is None else [self.query, *row.texts]

    def has_text(self, row: Row) -> bool:
        texts = row.texts[-1:] if self.task == "rerank" else row.texts
        return any(text.strip() if isinstance(text, str) else text for text in texts)

    def encode(self, model: Model, rows: list[Row]) -> list[Encoded]:
        rows = list(filter(self.has_text, rows))
        try:
            return model.encode(map(self.inputs, rows), self.instruction, self.prompt_name)
        except TextError as error:
            if place := rows[error.index].place:
                raise AmxError(f"Cannot score {place}: {error}") from error
            raise

    def score(self, model: Model, rows: list[Row], encoded: list[Encoded]) -> Scored:
        tagging = model.tag(encoded) if isinstance(model, Tagger) else None
        entities = tagging.entities() if tagging else ()
        logits = model.run([] if tagging else encoded, Keep.REPEATED)
        scores = model.scores(logits, self.dimensions, raw=self.raw, normalize=self.normalize)
        outputs = Outputs(
            logits, scores, np.array([row.truncated for row in encoded], bool), entities
        )
        return Scored(
            rows,
            list(map(self.has_text, rows)),
            [column.compute(outputs) for column in self.columns(model)],
            tokens=tagging.tokens if tagging else sum(len(row.ids) for row in encoded),
            truncated=int(outputs.truncated.sum()),
            spelling_special=sum(row.spells_special for row in encoded),
        )


def score_here(scoring: Scoring, model: Model, windows: Iterable[list[Row]]) -> Iterator[Scored]:
    """Tokenizes each window while the one before it runs."""
    with ThreadPoolExecutor(1) as tokenizer:
        started = ((rows, tokenizer.submit(scoring.encode, model, rows)) for rows in windows)
        for current, _next in pairwise(chain(started, [None])):
            assert current
            rows, encoded = current
            if rows:
                yield scoring.score(model, rows, encoded.result())
