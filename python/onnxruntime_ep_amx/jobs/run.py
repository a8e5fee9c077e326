"""A file job from end to end."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb

from onnxruntime_ep_amx.folder import OWN_FILES
from onnxruntime_ep_amx.jobs.formats import Format, format_of
from onnxruntime_ep_amx.jobs.progress import reporting
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.jobs.rendering import render_header, render_rows
from onnxruntime_ep_amx.jobs.scoring import Scoring, Source, score_here, windows
from onnxruntime_ep_amx.jobs.table import Table
from onnxruntime_ep_amx.jobs.writing import OutputFile, output_format
from onnxruntime_ep_amx.messages import AmxError, notice
from onnxruntime_ep_amx.terminal import printable


def run_job(
    scoring: Scoring,
    source: Source,
    output: Path | None,
    *,
    resume: bool,
    threads: int | None,
    ray: str | None,
) -> None:
    """Scores each row, into `output` or to standard output."""
    input, columns = source.path, source.columns
    format = output_format(output) if output else _screen_format(input, scoring.task)
    if output and output.exists() and input.exists() and output.samefile(input):
        raise AmxError(f"{output} is the input: choose another output")
    if resume and not output:
        raise AmxError("--resume needs the job's output file, in -o")
    model = scoring.open(threads)
    scoring.check(model, texts=len(columns))
    with open_table(source) as table:
        result_names = model.column_names(beside=table.names)
        file = output and OutputFile(output, _identity(scoring, table, columns), resume)
        done = file.rows if file else 0
        work = windows(table.rows(columns, _kept(table, format), done), model.max_tokens)
        if ray:
            from onnxruntime_ep_amx.jobs.cluster import score_on_ray

            results = score_on_ray(scoring, ray, threads or 1, work)
        else:
            notice(f"Back end: {model.back_end}")
            results = score_here(scoring, model, work)

        write = file.append if file else _print
        try:
            if not (file and file.has_header):
                write(render_header(format, [*table.names, *result_names]), 0)
            bar = bool(file) or not sys.stdout.isatty()
            for scored in reporting(results, done, table.length, model.max_tokens, bar=bar):
                write(render_rows(format, result_names, scored), len(scored.rows))
            if file:
                file.finish(table, result_names)
        except KeyboardInterrupt:
            if file:
                notice(f"Stopped after {file.rows:,} rows: --resume continues from there")
            raise
        except (OSError, duckdb.IOException) as error:
            if not file:
                raise
            raise AmxError(f"Cannot write {output}: {error}") from error


def _screen_format(input: Path, task: str) -> Format:
    format = format_of(input)
    if format in (None, Format.PARQUET):
        return Format.JSONL if task == "embed" else Format.TSV
    return format


def _kept(table: Table, format: Format) -> list[str]:
    if format in (Format.CSV, Format.TSV):
        return [column.text for column in table.columns]
    return [table.row_as_json] if format is Format.JSONL else []


def _identity(scoring: Scoring, table: Table, columns: Sequence[str]) -> dict[str, Any]:
    """What must not change between a job's start and its end."""
    settings = dataclasses.asdict(scoring)
    folder = settings.pop("folder")
    files = [(folder / name).stat() for name in OWN_FILES if (folder / name).exists()]
    return {
        **settings,
        "model": [[file.st_size, file.st_mtime_ns] for file in files],
        "input": [table.names, table.digest()],
        "column": [table.find(name).name for name in columns],
    }


def _print(text: str, _rows: int) -> None:
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
