"""A reply's tokens, divided into its thinking, its answer and its calls of tools."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.stopping import TextStream
from onnxruntime_ep_amx.generation.tools import CallFormat

_HEAD = re.compile(r'\s*\{"name": "([^"]+)", "\w+": ')
_PROMPT_END_TOKENS = 4  # A template may put line breaks after a token of thinking.
_Decoder = codecs.getincrementaldecoder("utf-8")


class CallPiece(NamedTuple):
    number: int  # Which of the reply's calls it belongs to.
    name: str | None  # Only a call's first piece has it.
    arguments: str


@dataclass
class Piece:
    """What some tokens have added."""

    thinking: str = ""
    text: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class Parts:
    """Markup counts by its tokens, which a grammar allows only where they belong."""

    def __init__(self, model: LanguageModel, prompt: Sequence[int], options: Options) -> None:
        self._vocabulary, self._ends, grammar = model.vocabulary, model.end_tokens, options.grammar
        self._think = model.chat.thinking if options.is_message else None
        last = (id for id in prompt[: -_PROMPT_END_TOKENS - 1 : -1] if not self._is_blank(id))
        last_id = next(last, None)
        self.is_thinking = bool(self._think and last_id == self._think.opening)
        self.may_think = bool(self._think and last_id not in self._think)
        self._thought = _Thought()

        is_json = grammar and grammar.has_schema  # A stop string would leave it broken.
        stops = [] if is_json else [*options.stop_strings, *model.manifest.stop_strings]
        self._answer = TextStream(stops)
        self._opens_text = options.is_message or not any(map(model.vocabulary.shown, prompt))
        self._skips_line_breaks = False

        self._format = (grammar and grammar.calls) or CallFormat()
        self._may_call_bare = bool(grammar and grammar.has_bare_calls)
        self._call: _Call | None = None
        self.calls: list[tuple[str, str]] = []  # The name and the arguments of each whole one.

        self._taken: list[Piece] = []
        self._piece = Piece()

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._taken)

    @property
    def thinking(self) -> str:
        return "".join(piece.thinking for piece in self._taken)

    @property
    def stopped(self) -> bool:
        return self._answer.stopped

    def take(self) -> Piece:
        piece, self._piece = self._piece, Piece()
        self._taken.append(piece)
        return piece

    def add(self, id: int, *, is_last: bool, is_complete: bool) -> None:
        """`is_complete` says that the reply ends here because its grammar does."""
        may_think, self.may_think = self.may_think, False
        shown = b"" if id in self._ends else self._vocabulary.shown(id)
        if self._think and may_think and id == self._think.opening:
            self.is_thinking = True
        elif self._think and self.is_thinking and id == self._think.closing:
            self.is_thinking, self._skips_line_breaks = False, True
        elif self.is_thinking:
            self._piece.thinking += self._thought.add(shown, is_last)
        elif id == self._format.opening:
            self._piece.text += self._answer.add(b"", is_last=True)
            self._call = _Call(len(self.calls), self._format.tail)
        elif self._call or (self._may_call_bare and shown.startswith(b"{")):
            self._add_to_call(id, shown, is_complete)
        elif not self.calls:  # Between calls stands only a line break.
            self._add_to_answer(id, shown, is_last)

    def _add_to_answer(self, id: int, shown: bytes, is_last: bool) -> None:
        hidden = "" if shown else self._vocabulary.spelling(id).decode(errors="replace")
        if shown and self._opens_text:
            shown, self._opens_text = self._vocabulary.shown(id, is_first=True), False
        if self._skips_line_breaks:
            shown = shown.lstrip(b"\n")
        if shown or not self._skips_line_breaks:
            self._skips_line_breaks = self._may_call_bare = False
        self._piece.text += self._answer.add(shown, hidden, is_last=is_last)

    def _add_to_call(self, id: int, shown: bytes, is_complete: bool) -> None:
        call = self._call = self._call or _Call(len(self.calls), self._format.tail)
        is_closing = id == self._format.closing
        if not is_closing and (new := call.add(shown)):
            pieces = self._piece.calls
            if new.name is None and pieces:  # Clients take two pieces in a chunk for two calls.
                earlier = pieces.pop()
                new = earlier._replace(arguments=earlier.arguments + new.arguments)
            pieces.append(new)
        if is_closing or is_complete:
            self.calls.append((call.name, call.arguments))
            self._call = None

    def _is_blank(self, id: int) -> bool:
        return self._vocabulary.spelling(id).isspace()


class _Thought:
    """Without the line breaks that stand around it."""

    def __init__(self) -> None:
        self._decoder, self._held, self._has_begun = _Decoder(errors="replace"), "", False

    def add(self, data: bytes, is_last: bool) -> str:
        text = self._held + self._decoder.decode(data, is_last)
        text = text if self._has_begun else text.lstrip("\n")
        certain = text.rstrip("\n")
        self._held, self._has_begun = text[len(certain) :], self._has_begun or bool(certain)
        return certain


class _Call:
    """Its grammar has made sure of its form, so its arguments lie between a head and a tail."""

    def __init__(self, number: int, tail: str) -> None:
        self._number, self._tail = number, tail
        self._decoder, self._held = _Decoder(errors="replace"), ""
        self.name = self.arguments = ""

    def add(self, data: bytes) -> CallPiece | None:
        self._held += self._decoder.decode(data)
        new_name = None
        if not self.name:
            if not (head := _HEAD.match(self._held)):
                return None
            self.name = new_name = head[1]
            self._held = self._held[head.end() :]
        text = self._held
        end = next(at for at in range(len(text) + 1) if self._tail.startswith(text[at:]))
        certain, self._held = text[:end], text[end:]
        self.arguments += certain
        return CallPiece(self._number, new_name, certain) if new_name or certain else None
