"""What a job computes for its rows, a window of them at a time."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from onnxruntime_ep_amx.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.model import Model
from onnxruntime_ep_amx.prompts import Encoded

# A window is what an interrupted job computes again, so it is about one batch.
_CHARACTERS_PER_TOKEN = 4
_WINDOW_ROWS = 256


class Row(NamedTuple):
    texts: Sequence[str]
    cells: Sequence[str | None]  # What the output keeps of the input.


class Source(NamedTuple):
    path: Path
    columns: list[str]  # One of texts, or two of pairs.
    lines: bool  # Whether a file of no known format holds a text a line, rather than a table.
    encoding: str


class Scored(NamedTuple):
    rows: list[Row]
    results: list[tuple[Any, ...] | None]  # None where a row has no text.
    tokens: int
    truncated: int


@dataclass(frozen=True)
class Scoring:
    """All that a row's result depends on, besides its texts."""

    task: str
    folder: Path
    max_tokens: int | None = None
    instruction: str | None = None
    dimensions: int | None = None
    query: str | None = None

    @property
    def column(self) -> str:
        return "document" if self.task == "rerank" else "text"

    def source(
        self, path: Path, columns: Sequence[str], query_column: str | None, encoding: str
    ) -> Source:
        """The input, with the usual names for the columns that the user did not name."""
        names = list(columns) or [self.column]
        if self.task == "rerank" and self.query is None:
            names.insert(0, query_column or "query")
        elif query_column:
            raise AmxError("--query-column is for a reranker that is given no QUERY")
        return Source(path, names, lines=not columns and len(names) == 1, encoding=encoding)

    def open(self, threads: int | None) -> Model:
        return Model(self.folder, self.task, threads, self.max_tokens)

    def check(self, model: Model, texts: int) -> None:
        """Raises now what every row would raise later, without running the model."""
        self.encode(model, [Row(["a"] * texts, cells=())])
        self.score(model, [], [])

    def inputs(self, row: Row) -> Sequence[str]:
        return row.texts if self.query is None else [self.query, *row.texts]

    def has_text(self, row: Row) -> bool:
        return bool("".join(row.texts[-1:] if self.task == "rerank" else row.texts).strip())

    def encode(self, model: Model, rows: list[Row]) -> list[Encoded]:
        rows = list(filter(self.has_text, rows))
        return [model.prompt.encode(self.inputs(row), self.instruction) for row in rows]

    def score(self, model: Model, rows: list[Row], encoded: list[Encoded]) -> Scored:
        scores = model.scores(model.run(encoded), self.dimensions)
        values = zip(*map(_plain, model.columns(scores)), strict=True)
        return Scored(
            rows,
            [next(values) if self.has_text(row) else None for row in rows],
            tokens=sum(len(row.ids) for row in encoded),
            truncated=sum(row.truncated for row in encoded),
        )


def windows(rows: Iterable[Row], max_tokens: int) -> Iterator[list[Row]]:
    window: list[Row] = []
    tokens = 0
    for row in rows:
        window.append(row)
        tokens += min(len(row.texts[-1]) // _CHARACTERS_PER_TOKEN, max_tokens)
        if tokens >= TOKEN_BUDGET or len(window) == _WINDOW_ROWS:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def score_here(scoring: Scoring, model: Model, windows: Iterable[list[Row]]) -> Iterator[Scored]:
    """Tokenizes each window while the one before it runs."""
    with ThreadPoolExecutor(1) as tokenizer:
        started = ((rows, tokenizer.submit(scoring.encode, model, rows)) for rows in windows)
        for current, _next in pairwise(chain(started, [None])):
            assert current
            rows, encoded = current
            yield scoring.score(model, rows, encoded.result())


def _plain(column: NDArray[Any]) -> Any:
    """Python values. A float keeps the few digits that identify it as a float32."""
    return (column.astype(str).astype(float) if column.dtype.kind == "f" else column).tolist()
