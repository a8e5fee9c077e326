"""Sessions in a forked child, which has none of its parent's threads."""

import ctypes
import functools
import os
from weakref import WeakSet

_owners: WeakSet[object] = WeakSet()


def make_fork_safe(owner: object) -> None:
    """`owner` is a session, or has one among its attributes. A child can then run it, and exit."""
    _register()
    _owners.add(owner)


@functools.cache
def _register() -> None:
    os.register_at_fork(after_in_child=_in_child)


def _in_child() -> None:
    # Closing a session waits for its threads, so the child must never do it. Even a global would
    # be released as the interpreter shuts down.
    inherited = [vars(owner).copy() for owner in _owners]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    # tokenizers stops using its own lost threads only where this is not set.
    if "TOKENIZERS_PARALLELISM" in os.environ:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
