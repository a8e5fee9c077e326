"""A job on texts that were typed on the command line."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from onnxruntime_ep_amx.jobs.cells import as_text
from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.output_rows import OutputRows
from onnxruntime_ep_amx.jobs.progress import Tally
from onnxruntime_ep_amx.jobs.rendering import Lines
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.run import Destination, print_lines, run_job, usual_format
from onnxruntime_ep_amx.jobs.scoring import Scoring
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.terminal import print_table


def score_typed(scoring: Scoring, texts: list[str], destination: Destination) -> None:
    key = scoring.task.COLUMN
    rows = [Row([text], {key: text}, json=json.dumps({key: text})) for text in texts]
    if other := set(destination.keep) - {key}:
        raise AmxError(f"Texts that are typed have only the column {key!r}, and no {min(other)!r}")
    if destination.path:
        with TemporaryFile("w") as typed:  # With no name, so that a killed job leaves no texts.
            typed.writelines(f"{row.json}\n" for row in rows)
            typed.flush()
            run_job(
                scoring, scoring.input_spec(Path(f"/dev/fd/{typed.fileno()}"), [key]), destination
            )
        return

    task = scoring.open()
    scoring.check(task, columns=1)
    scored = scoring.score(task, rows, scoring.encode(task, rows))
    columns = task.columns(scoring.options)
    output = OutputRows({key: key}, key, columns, [key] if destination.keep else None)
    format, written = destination.format or usual_format(columns), output.of(scored)
    if destination.format or format is Format.JSONL or not sys.stdout.isatty():
        lines = Lines(format, output.kept, columns, output.written_text_key)
        print_lines(lines.header() + lines.render(written))
    else:
        print_table(
            [*(column.name for column in columns), *output.kept], _table_rows(written, output.kept)
        )
    tally = Tally()
    tally.add(scored)
    tally.report(task.cut_at(scoring.options))


def _table_rows(scored: Scored, kept: Iterable[str]) -> list[list[object]]:
    columns = (
        values.tolist() if isinstance(values, np.ndarray) else map(as_text, values)
        for values in scored.values
    )
    computed, missing = zip(*columns, strict=True), [None] * len(scored.values)
    return [
        [*(next(computed) if has_text else missing), *(row.cells[key] for key in kept)]
        for row, has_text in zip(scored.rows, scored.has_text, strict=True)
    ]
