"""Making the sessions that other libraries open ours."""

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnxruntime as ort

from .session import InferenceSession

_PACKAGE = __name__.partition(".")[0]

_lock = threading.Lock()
_open_blocks = 0
_stock_init = ort.InferenceSession.__init__


@contextmanager
def accelerate() -> Iterator[None]:
    """While the block is open, each `onnxruntime.InferenceSession` opened is an `InferenceSession`.

    That holds in every thread. The sessions stay as they are once the block has ended.
    """
    global _open_blocks, _stock_init
    with _lock:
        if not _open_blocks:
            # The class itself is changed, since libraries hold it under names of their own.
            _stock_init = ort.InferenceSession.__init__
            ort.InferenceSession.__init__ = functools.wraps(_stock_init)(_init)
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                ort.InferenceSession.__init__ = _stock_init


def _init(session: ort.InferenceSession, *arguments: Any, **keywords: Any) -> None:
    # This package means the sessions that it opens: many are references for the fused graph.
    if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == _PACKAGE:
        _stock_init(session, *arguments, **keywords)
    else:
        kind: type = type(session)
        session.__class__ = _accelerated(kind)
        InferenceSession.__init__(session, *arguments, **keywords)


@functools.cache
def _accelerated(kind: type) -> type:
    """A library's own subclass keeps its methods, which reach ours through `super()`."""
    if issubclass(kind, InferenceSession):
        return kind
    if kind is ort.InferenceSession:
        return InferenceSession
    return type(kind.__name__, (kind, InferenceSession), {"__module__": kind.__module__})
