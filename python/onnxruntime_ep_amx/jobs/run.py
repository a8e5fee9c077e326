"""A file job from end to end."""

import dataclasses
import gc
import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxruntime_ep_amx.jobs.formats import Format, format_of
from onnxruntime_ep_amx.jobs.input_files import InputSpec, Shard, find_shards, refuse_overlap
from onnxruntime_ep_amx.jobs.output_rows import OutputRows
from onnxruntime_ep_amx.jobs.progress import reporting
from onnxruntime_ep_amx.jobs.reading import MAX_COLUMNS, Table
from onnxruntime_ep_amx.jobs.rendering import Lines
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring, score_here
from onnxruntime_ep_amx.jobs.windows import windows
from onnxruntime_ep_amx.jobs.writing import OutputFile, open_output, output_format
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.checksums import digest
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind, find_kind, named_apart
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.terminal import printable

if TYPE_CHECKING:
    from onnxruntime_ep_amx.jobs.parquet_output import ParquetOutput
    from onnxruntime_ep_amx.jobs.workbook_output import WorkbookOutput


class Destination(NamedTuple):
    path: Path | None  # None for standard output.
    format: Format | None = None
    resume: bool = False
    keep: Sequence[str] = ()  # The input's columns to write, if the user has named any.


def run_job(
    scoring: Scoring, spec: InputSpec, destination: Destination, ray: str | None = None
) -> None:
    output = destination.path
    if destination.resume and not output:
        raise AmxError("--resume needs the job's output file, in -o")
    shards = find_shards(spec)
    format = output_format(output) if output else destination.format
    refuse_overlap(spec, shards, output)
    with ExitStack() as cleanup:
        file = output and cleanup.enter_context(open_output(output, destination.resume))
        task = scoring.open()
        scoring.check(task, len(spec.columns))
        results = task.columns(scoring.options)
        format = format or _printed_format(shards[0], results)
        if file and _reads_twice(file, shards[0]):
            shards[0].copy_pipe(cleanup)
        spec = spec._replace(is_secret=find_kind(results, Kind.REDACTED) is not None)
        table = Table(spec, shards, format)
        if table.has_more_keys and format is not Format.JSONL:
            raise AmxError(f"The input has over {MAX_COLUMNS:,} keys: write it as JSON Lines")
        if table.first_conversation:  # A model with no chat template refuses them all.
            scoring.encode(task, [table.first_conversation])
        job = _Job(scoring, task, table, ray, [*map(table.find, destination.keep)])
        gc.freeze()  # Or each window of rows has the collector walk every module's objects again.
        cleanup.callback(gc.unfreeze)
        if file:
            job.save(file)
        else:
            job.print(format)


@dataclasses.dataclass
class _Job:
    scoring: Scoring
    task: AnyTask
    table: Table
    ray: str | None
    keep: list[str]

    def __post_init__(self) -> None:
        columns = self.task.columns(self.scoring.options)
        self.results = named_apart(columns, self.table.columns.values())
        self.rows = OutputRows(self.table.columns, self.table.text_keys[-1], columns, self.keep)

    def print(self, format: Format) -> None:
        lines, done = self._lines(format), 0
        print_lines(lines.header())
        for scored in self._score(self.table.rows_and_pauses(), 0, bar=not sys.stdout.isatty()):
            print_lines(lines.render(self.rows.of(scored, done)))
            done += len(scored.rows)

    def save(self, file: OutputFile) -> None:
        renderer = self._renderer(file.format)
        rows, identity = self.table.rows_and_pauses(), self._identity(file.format)
        file.assume(self.scoring.default_record())
        if file.is_from_earlier_release:
            from onnxruntime_ep_amx.jobs.migration import EarlierJob

            earlier = EarlierJob(file, self.scoring, self.task, self.table, self.results)
            finished = earlier.finished_windows(identity)
            parts = ((renderer.render(scored), scored.rows) for scored in finished)
            file.migrate(identity, chain([(renderer.header(), [])], parts))
            rows = islice(rows, file.rows, None)
        else:
            file.begin(identity, renderer.header(), filter(None, rows))
        try:
            for scored in self._score(rows, file.rows, bar=True):
                file.append(renderer.render(self.rows.of(scored, file.rows)), scored.rows)
            file.finish(None if isinstance(renderer, Lines) else renderer.join)
        except KeyboardInterrupt:
            log.warning(f"Stopped after {file.rows:,} rows: --resume continues from there")
            raise

    def _renderer(self, format: Format) -> "Lines | ParquetOutput | WorkbookOutput":
        if format is Format.PARQUET:
            from onnxruntime_ep_amx.jobs.parquet_output import ParquetOutput

            return ParquetOutput(self.table, self.results, self.rows)
        if format is Format.XLSX:
            from onnxruntime_ep_amx.jobs.workbook_output import WorkbookOutput

            return WorkbookOutput(self.table, self.results, self.rows)
        return self._lines(format)

    def _lines(self, format: Format) -> Lines:
        kept, key = self.rows.kept, self.rows.written_text_key
        return Lines(format, kept, self.results, key, quotes_empty=not self.table.quotes_all)

    def _score(self, rows: Iterator[Row | None], done: int, *, bar: bool) -> Iterator[Scored]:
        scoring, task = self.scoring, self.task
        most_tokens = sys.maxsize if task.is_windowed(scoring.options) else task.max_tokens
        budget = scoring.window_tokens() // task.rows_per_input
        work = windows(rows, budget, most_tokens, task.least_tokens, task.window_rows)
        if self.ray:
            from onnxruntime_ep_amx.jobs.cluster import score_on_ray

            results = score_on_ray(scoring, self.ray, work)
        else:
            log.info(f"Back end: {task.model.back_end}")
            results = score_here(scoring, task, work)
        return reporting(results, done, self.table.length, task.cut_at(scoring.options), bar=bar)

    def _identity(self, format: Format) -> dict[str, Any]:
        """What must not change between a job's start and its end, besides its finished rows."""
        table = self.table
        names = [column.name for column in self.results]
        names += table.columns.values() if format.is_delimited else []
        return {
            **self.scoring.record(),
            "model": {file.name: digest(file) for file in self.scoring.model_files()},
            "column": [table.columns[key] for key in table.text_keys],
            "keep": self.keep or None,
            "header": hashlib.sha256(ascii(names).encode()).hexdigest(),
        }


def print_lines(lines: bytes) -> None:
    text = lines.decode()
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def usual_format(columns: list[Column]) -> Format:
    long = (Kind.VECTOR, Kind.VECTORS, Kind.SCORES)
    return Format.JSONL if any(column.kind in long for column in columns) else Format.TSV


def _printed_format(input: Shard, columns: list[Column]) -> Format:
    format = format_of(input.suffix)
    return format if format and format.is_text else usual_format(columns)


def _reads_twice(file: OutputFile, input: Shard) -> bool:
    """Some outputs are joined with the input at the end, and a header needs every object's keys."""
    needs_keys = file.format.is_delimited and input.may_pipe_objects()
    return needs_keys or not file.format.is_text or file.is_from_earlier_release
