"""Rows in windows, which are tokenized, scored and saved together."""

import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from onnxruntime_ep_amx.jobs.rows import MAX_ROW_CHARACTERS, Row

Item = TypeVar("Item")

_CHARACTERS_PER_TOKEN = 4
_LEAST_TOKENS_PER_ROW = 8
_PAUSE_SECONDS = 0.5
_ROWS_AHEAD = 64


def windows(
    rows: Iterable[Row | None], budget: int, max_tokens: int, least_tokens: int, most_rows: int
) -> Iterator[list[Row]]:
    """About `budget` tokens each. At a pause an empty window says to finish all before it."""
    window: list[Row] = []
    tokens = size = 0
    least = max(least_tokens, _LEAST_TOKENS_PER_ROW)
    for row in rows:
        if row:
            window.append(row)
            text = row.texts[-1]
            length = len(text) if isinstance(text, str) else row.size
            tokens += max(least, min(length // _CHARACTERS_PER_TOKEN, max_tokens))
            size += row.size
        is_full = tokens >= budget or size >= MAX_ROW_CHARACTERS or len(window) >= most_rows
        if window and (not row or is_full):
            yield window
            window, tokens, size = [], 0, 0
        if not row:
            yield []
    if window:
        yield window


def arriving(items: Iterable[Item]) -> Iterator[Item | None]:
    """Reads in a thread, and gives None before an error and whenever the items keep it waiting."""
    ahead: queue.Queue[Item | Exception] = queue.Queue(_ROWS_AHEAD)

    def read() -> None:
        try:
            for item in items:
                ahead.put(item)
            ahead.put(StopIteration())
        except Exception as error:
            ahead.put(error)

    threading.Thread(target=read, daemon=True).start()
    patience = _PAUSE_SECONDS
    while True:
        try:
            began = time.monotonic()
            item = ahead.get(timeout=max(patience, 0))
            patience -= time.monotonic() - began  # Short waits add up, as when rows trickle in.
        except queue.Empty:
            yield None
            item, patience = ahead.get(), _PAUSE_SECONDS
        if isinstance(item, StopIteration):
            return
        if isinstance(item, Exception):
            yield None
            raise item
        yield item
