"""What classify, rerank, embed and tag share: texts come from the command line, or from a file."""

import json
import os
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from onnxruntime_ep_amx.jobs.cells import as_json
from onnxruntime_ep_amx.jobs.formats import Format, content_suffix, format_of
from onnxruntime_ep_amx.jobs.progress import Tally
from onnxruntime_ep_amx.jobs.rendering import Lines
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.run import Destination, Workers, print_lines, run_job
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.jobs.source import Source
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.terminal import print_table, printable


def score_texts(
    scoring: Scoring,
    texts: list[str] | None,
    source: Source | None,
    destination: Destination,
    workers: Workers,
) -> None:
    file = next(filter(_names_a_file, [*(texts or []), scoring.query or ""]), None)
    if bool(texts) == bool(source):
        hint = ", with a pattern in quotes: --input 'parts/*.csv'" if file else ""
        raise AmxError(f"Give either texts or --input FILE (- for standard input){hint}")
    if texts and (destination.resume or workers.ray):
        raise AmxError("--resume and --ray go with --input FILE")
    if destination.format and (destination.path or not destination.format.is_text):
        raise AmxError("--output-format is for standard output, and is csv, tsv or jsonl")
    if file:
        log.warning(printable(f"{file} is taken as a text. To score its rows, use --input {file}"))

    if source:
        run_job(scoring, source, destination, workers)
    elif texts and destination.path:
        with NamedTemporaryFile("w", suffix=".jsonl") as typed:
            typed.writelines(json.dumps({scoring.column: text}) + "\n" for text in texts)
            typed.flush()
            source = scoring.source(Path(typed.name), [], None, "utf-8")
            run_job(scoring, source, destination, workers)
    elif texts:
        _print_results(scoring, texts, destination.format, workers.threads)


def _names_a_file(text: str) -> bool:
    """An existing one with a suffix, or a mistyped table. Unlike Path's, this test cannot raise."""
    suffix = content_suffix(Path(text))
    is_table = format_of(suffix) is not None and " " not in text
    return is_table or (bool(suffix) and os.path.isfile(text))  # noqa: PTH113


def _print_results(
    scoring: Scoring, texts: list[str], format: Format | None, threads: int | None
) -> None:
    model, key = scoring.open(threads), scoring.column
    scoring.check(model, texts=1)
    rows = [Row([text], {key: text}, json=json.dumps({key: text})) for text in texts]
    scored = scoring.score(model, rows, scoring.encode(model, rows))
    results = scoring.columns(model)
    format = format or (Format.JSONL if scoring.task == "embed" else None)
    if format or not sys.stdout.isatty():
        lines = Lines(format or Format.TSV, {key: key}, results, key)
        print_lines(lines.header() + lines.render(scored))
    else:
        print_table([*(column.name for column in results), key], _table_rows(scored))
    tally = Tally()
    tally.add(scored)
    tally.report(model.max_tokens)


def _table_rows(scored: Scored) -> list[list[object]]:
    columns = (
        values.tolist() if isinstance(values, np.ndarray) else map(as_json, values)
        for values in scored.values
    )
    computed, missing = zip(*columns, strict=True), [None] * len(scored.values)
    return [
        [*(next(computed) if has_text else missing), *row.texts]
        for row, has_text in zip(scored.rows, scored.has_text, strict=True)
    ]
