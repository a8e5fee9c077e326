"""What classify, rerank and embed share: texts come from the command line, or from a file."""

import json
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.progress import report_exceptions
from onnxruntime_ep_amx.jobs.rendering import render_header, render_rows
from onnxruntime_ep_amx.jobs.scoring import Row, Scoring, Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.terminal import print_table


def score_texts(
    scoring: Scoring,
    texts: list[str] | None,
    source: Source | None,
    output: Path | None,
    resume: bool,
    threads: int | None,
    ray: str | None,
) -> None:
    if bool(texts) == bool(source):
        raise AmxError("Give either texts or --input FILE (- for standard input)")
    if texts and (resume or ray):
        raise AmxError("--resume and --ray go with --input FILE")
    if texts and not output:
        _print_results(scoring, texts, threads)
        return

    from onnxruntime_ep_amx.jobs.run import run_job

    with NamedTemporaryFile("w", suffix=".jsonl") as typed:
        typed.writelines(json.dumps({scoring.column: text}) + "\n" for text in texts or [])
        typed.flush()
        source = source or scoring.source(Path(typed.name), [], None, "utf-8")
        run_job(scoring, source, output, resume=resume, threads=threads, ray=ray)


def _print_results(scoring: Scoring, texts: list[str], threads: int | None) -> None:
    model = scoring.open(threads)
    as_json = scoring.task == "embed"
    cells = (json.dumps({scoring.column: text}) if as_json else text for text in texts)
    rows = [Row([text], [cell]) for text, cell in zip(texts, cells, strict=True)]
    scored = scoring.score(model, rows, scoring.encode(model, rows))
    names = model.column_names(beside=[])
    if as_json or not sys.stdout.isatty():
        format = Format.JSONL if as_json else Format.TSV
        header = render_header(format, [scoring.column, *names])
        print(header + render_rows(format, names, scored), end="")
    else:
        results = (result or [None] * len(names) for result in scored.results)
        lines = ([*result, text] for result, text in zip(results, texts, strict=True))
        print_table([*names, scoring.column], lines)
    report_exceptions(scored.truncated, scored.results.count(None), model.max_tokens)
