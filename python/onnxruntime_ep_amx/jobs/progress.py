"""A job's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from onnxruntime_ep_amx.jobs.scoring import Scored
from onnxruntime_ep_amx.messages import notice

_SECONDS_BETWEEN_LINES = 30


def reporting(
    windows: Iterable[Scored], done: int, total: int, max_tokens: int, *, bar: bool
) -> Iterator[Scored]:
    """Passes the windows through, and ends with a summary of them."""
    bar = bar and sys.stderr.isatty()
    columns = BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    console = Console(stderr=True)
    began = last_line = time.monotonic()
    tokens = truncated = empty = 0

    def status() -> str:
        rate = tokens / (time.monotonic() - began)
        return f"{done:,} of {total:,} rows, {rate:,.0f} tokens/s"

    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = progress.add_task("", total=total, completed=done)
    with progress if bar else nullcontext():
        for scored in windows:
            yield scored
            done += len(scored.rows)
            tokens += scored.tokens
            truncated += scored.truncated
            empty += scored.results.count(None)
            progress.update(task, completed=done, description=status())
            if not bar and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                notice(status())
                last_line = time.monotonic()
    notice(status())
    report_exceptions(truncated, empty, max_tokens)


def report_exceptions(truncated: int, empty: int, max_tokens: int) -> None:
    if truncated:
        notice(f"Texts truncated to fit {max_tokens} tokens: {truncated:,}")
    if empty:
        notice(f"Empty texts, left without a result: {empty:,}")
