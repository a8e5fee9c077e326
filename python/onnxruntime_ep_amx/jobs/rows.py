"""A row of any format, as the readers give it and as a job carries it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.terminal import printable

MAX_ROW_CHARACTERS = 16 << 20

Text = str | list[dict[str, Any]]  # A list is a conversation.


class Record(NamedTuple):
    number: int  # Of the line that it starts on or, in Parquet and in a sheet, of the row.
    cells: Mapping[str, Any]
    size: int
    json: str | None = None  # An object as the file spells it.
    number_formats: Mapping[str, str] = {}  # Of a sheet's cells.
    may_round: bool = False  # Whether the cells may round numbers that `json` spells in full.


class Row(NamedTuple):
    texts: Sequence[Text]
    cells: Mapping[str, Any] = {}
    size: int = 0
    json: str | None = None
    number_formats: Mapping[str, str] = {}
    place: str = ""  # For messages: "line 3 of in.csv".


class BadLine(AmxError):
    """What is wrong in a file. Whoever opened the file adds its name."""


class Notices:
    """Says each kind of thing once, though many rows may show it and a file is read twice."""

    def __init__(self) -> None:
        self.given: set[str] = set()
        self.file = ""

    def give(self, kind: str, message: str) -> None:
        if kind not in self.given:
            self.given.add(kind)
            log.warning(printable(f"{self.file}: {message}" if self.file else message))


def too_long(line: int) -> BadLine:
    return BadLine(f"the row on line {line} is longer than {MAX_ROW_CHARACTERS:,} characters")
