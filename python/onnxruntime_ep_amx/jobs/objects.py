"""JSON objects through Python's decoder, one at a time: a line each, indented, or in an array."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from onnxruntime_ep_amx.jobs.cells import as_json
from onnxruntime_ep_amx.jobs.rows import MAX_ROW_CHARACTERS, BadLine, Notices, Record, too_long

_SPACE = re.compile(r"[ \t\r\n]*")
# Python writes these words, which are not JSON.
_BARE_WORD = re.compile(r'(?:[^"NI]++|"(?:[^"\\]++|\\.)*+")*+[NI]')
_SMALL = 1 << 12


def read_objects(pieces: Iterator[str], notices: Notices) -> Iterator[Record]:
    """`pieces` are lines, or parts of long ones: a whole array may stand on one line."""
    text = _Text(pieces, notices)
    while mark := text.next_mark():
        if mark != "[":
            yield text.take_object()
            continue
        text.skip(1)
        while text.next_mark() != "]":
            yield text.take_object()
            if text.next_mark() == ",":
                text.skip(1)
            elif text.next_mark() != "]":
                raise BadLine(f"line {text.line} is not valid JSON: expecting ',' or ']'")
        text.skip(1)


def exact_cells(spelled: str) -> dict[str, Any]:
    """Slower than a record's own cells: a number that a float would respell is a Decimal."""
    try:
        return dict(_EXACT_DECODER.decode(spelled))
    except (ArithmeticError, RecursionError):
        raise BadLine("an object has too large an exponent, or is nested too deeply") from None


class _Text:
    def __init__(self, pieces: Iterator[str], notices: Notices) -> None:
        self.line, self._notices = 1, notices
        self._pieces, self._held, self._at = pieces, "", 0

    def skip(self, count: int) -> None:
        self.line += self._held.count("\n", self._at, self._at + count)
        self._at += count

    def next_mark(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._held, self._at)
            self.skip(len(space[0]) if space else 0)
            if self._at < len(self._held):
                return self._held[self._at]
            self._held, self._at = next(self._pieces, ""), 0
            if not self._held:
                return ""

    def take_object(self) -> Record:
        if (mark := self.next_mark()) != "{":
            problem = "must be an object" if mark else "ends inside an array"
            raise BadLine(
                f"line {self.line} {problem}, and a row is one such as " + '{"text": "..."}'
            )
        while True:
            try:
                cells, end = _DECODER.raw_decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                is_whole = self._held.endswith("\n") and error.pos < len(self._held)
                if is_whole or not self._hold_more():
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise BadLine(
                        f"the object on line {self.line} is not valid JSON: {cause}"
                    ) from None
            except (ValueError, RecursionError) as error:
                raise BadLine(f"the object on line {self.line} cannot be read: {error}") from None
        spelled = self._held[self._at : end]
        if len(spelled) > MAX_ROW_CHARACTERS:
            raise too_long(self.line)
        record = Record(self.line, cells, len(spelled), spelled, may_round=True)
        if ("NaN" in spelled or "Infinity" in spelled) and _BARE_WORD.match(spelled):
            self._notices.give(
                "not finite",
                f"JSON has no NaN or Infinity: they are strings, first on line {self.line}",
            )
            cells = exact_cells(spelled)
            record = Record(self.line, cells, len(spelled), as_json(cells))
        self.skip(len(spelled))
        return record

    def _hold_more(self) -> bool:
        """Reads on to where the object could end, and twice as far each time if it is large."""
        held = self._held[self._at :]
        if len(held) > MAX_ROW_CHARACTERS:
            raise too_long(self.line)
        more, size = [], 0
        for piece in self._pieces:
            more.append(piece)
            size += len(piece)
            if size > max(len(held), _SMALL) or ("}" in piece and len(held) < _SMALL):
                break
        self._held, self._at = held + "".join(more), 0
        return bool(more)


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = next(
            key for (key, _), kept in zip(pairs, [*members, None], strict=False) if key != kept
        )
        raise ValueError(f"it has the key {repeated!r} twice")
    return members


def _exact(spelled: str) -> float | Decimal:
    return number if repr(number := float(spelled)) == spelled else Decimal(spelled)


_DECODER = json.JSONDecoder(object_pairs_hook=_members)
_EXACT_DECODER = json.JSONDecoder(parse_float=_exact)
