"""What a user chooses. A task's subclasses give its keywords, its flags and its jobs' records.

Values are hashable, and fit JSON. A field that is added later must default to the old behaviour,
since an interrupted job that does not record it is taken to have had the default.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple


class Flag(NamedTuple):
    """In a field's annotation, puts it on the command line under its own name."""

    help: str
    metavar: str | None = None
    min: int | None = None
    item: Callable[[str], object] | None = None  # Reads each of A,B,... or of several flags.
    file_help: str | None = None  # Adds --NAME-file, which reads the text from a file.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Chosen once, as a model is opened. Every command has flags for these four."""

    max_tokens: int | None = None
    special_tokens: bool = False
    threads: int | None = None
    kv_cache_mb: float | None = None


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """Chosen for each call."""

    instruction: str | None = None
    prompt_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class TextOptions(TaskOptions):
    """For a task that takes instructions, and cuts long texts."""

    instruction: Annotated[
        str | None, Flag("For the template's {instruction}: the task, or what to retrieve.", "TEXT")
    ] = None
    mark_truncated: Annotated[bool, Flag("Add a column that says whether a text was cut.")] = False
