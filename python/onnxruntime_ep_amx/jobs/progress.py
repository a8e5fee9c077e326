"""A job's progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.terminal import printable
from onnxruntime_ep_amx.text.encoding import special_tokens_warning

_SECONDS_BETWEEN_LINES = 30
_ERRORS_SHOWN = 10


@dataclass
class Tally:
    rows: int = 0
    tokens: int = 0
    truncated: int = 0
    empty: int = 0
    failed: int = 0
    spelling_special: int = 0

    def add(self, scored: Scored) -> None:
        self.rows += len(scored.rows)
        self.tokens += scored.tokens
        self.truncated += scored.truncated
        self.empty += scored.has_text.count(False)
        self.spelling_special += scored.spelling_special
        for error in scored.errors[: max(_ERRORS_SHOWN - self.failed, 0)]:
            log.warning(printable(error))
        self.failed += len(scored.errors)

    def report(self, max_tokens: int) -> None:
        if self.truncated:
            log.warning(f"Texts truncated to fit {max_tokens} tokens: {self.truncated:,}")
        if self.empty:
            log.warning(f"Empty texts, left without a result: {self.empty:,}")
        if self.failed:
            log.warning(f"Rows that failed, and have an error for a result: {self.failed:,}")
        if self.spelling_special:
            log.warning(special_tokens_warning(self.spelling_special, self.rows - self.empty))


def reporting(
    windows: Iterable[Scored], done: int, total: int | None, max_tokens: int, *, bar: bool
) -> Iterator[Scored]:
    """Passes the windows through, and ends with a summary of them. A pipe has no `total`."""
    bar = bar and sys.stderr.isatty()
    columns = BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    console = Console(stderr=True)
    began = last_line = time.monotonic()
    tally = Tally()

    def status() -> str:
        rate = tally.tokens / (time.monotonic() - began)
        of_total = "" if total is None else f" of {total:,}"
        return f"{done + tally.rows:,}{of_total} rows, {rate:,.0f} tokens/s"

    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = progress.add_task("", total=total, completed=done)
    try:
        with progress if bar else nullcontext():
            for scored in windows:
                yield scored
                tally.add(scored)
                progress.update(task, completed=done + tally.rows, description=status())
                if not bar and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    log.info(status())
                    last_line = time.monotonic()
        log.info(status())
    finally:  # A job on an endless pipe ends only when it is stopped.
        tally.report(max_tokens)
