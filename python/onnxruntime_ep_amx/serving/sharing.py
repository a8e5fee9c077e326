"""Which tokens a request may share with other requests. docs/cache.md gives the rule.

A shared token takes no time, so sharing token by token would let a client spell out another's text
by guessing. Rows are therefore divided into parts, each with a scope on its first token. The scope
of a part that may be shared is a hash of the row up to its end, so it is found whole or not at all.
Any other part has a scope that is its request's alone.
"""

import hashlib
import secrets
import threading
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Generic, NamedTuple, TypeVar

from onnxruntime_ep_amx.generation.conversations import TemplateInputs
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.running.scopes import MOST_SCOPE, TOKEN_MASK, Scopes, with_scopes
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.text.chat import is_conversation
from onnxruntime_ep_amx.text.encoding import Encoded, Input, Text
from onnxruntime_ep_amx.text.tokenizing import common_length

Value = TypeVar("Value")

_SECRET = secrets.token_bytes(32)  # So that nobody can search for two texts with one scope.
_PROBES = ("a", ".")  # What rows with either text begin with does not come from their text.
_UNKNOWN_CHARACTER = "\U0010fffd"
_KEPT_PREAMBLES = 64
_KEPT_REPLIES = 4096


class Owner:
    """One request, or all that give one `prompt_cache_key`."""

    def __init__(self, cache_key: str | None = None) -> None:
        self.has_key = bool(cache_key)
        self.scope = _scope(_hash(repr(cache_key or secrets.token_hex())))


class Layout(NamedTuple):
    """What a request puts around each of its texts."""

    task: AnyTask  # The served one, or one with the request's template.
    instruction: str | None = None
    prompt_name: str | None = None
    template_inputs: TemplateInputs | None = None  # Those of a conversation that is to be answered.


class Sharing:
    """What one served model's requests may have in common. Any thread may use it."""

    def __init__(self, task: AnyTask) -> None:
        self.task, self.model = task, task.model
        self._preambles = _Recent[Sequence[int]](_KEPT_PREAMBLES)
        # A reply is computed before it can be hashed, so the next turn must look its scopes up.
        self._replies = _Recent[Scopes](_KEPT_REPLIES)

    def scored(
        self, layout: Layout, inputs: Sequence[Input], rows: Sequence[Encoded], own: Owner
    ) -> list[Encoded]:
        """The `rows` of `inputs`, ready to run."""
        if not self.model.manifest.causal:
            return list(rows)
        scoped = []
        for items, row in zip(inputs, rows, strict=True):
            # Whatever is appended to the row, such as the request's labels, is its own too.
            scopes = self._scopes(layout, items, row, own) | {max(len(row.ids) - 1, 0): own.scope}
            scoped.append(row._replace(ids=with_scopes(row.ids, scopes)))
        return scoped

    def prompt(self, text: Text, row: Encoded, own: Owner, inputs: TemplateInputs) -> Scopes:
        """Those of a prompt and its reply."""
        if own.has_key or not is_conversation(text):
            return {common_length(row.ids, self._fixed_start): own.scope}
        layout = Layout(self.task, template_inputs=inputs)
        return self._scopes(layout, [text], row, own) | {len(row.ids): own.scope}

    def note_reply(self, prompt: Sequence[int], scopes: Scopes, reply: str) -> None:
        """Lets a conversation that repeats this prompt and all of its reply find their tokens."""
        if len(prompt) in scopes and len(scopes) > 1:
            start = max(position for position in scopes if position < len(prompt))
            key = self._reply_key(_hash(prompt[:start]), prompt[start:], reply)
            self._replies.put(key, {at: scopes[at] for at in (start, len(prompt))})

    def _scopes(self, layout: Layout, items: Input, row: Encoded, own: Owner) -> dict[int, int]:
        is_ours = layout.task.manifest.template == self.task.manifest.template
        preamble = self._preamble(layout, items)
        end = common_length(row.ids, preamble)
        public = min(end, common_length(preamble, self._fixed_start)) if is_ours else 0
        if own.has_key:
            return {public: own.scope}
        scopes = {public: _scope(_hash(preamble))}
        if len(items) == 1 and is_conversation(items[0]) and not row.truncated:
            return scopes | self._messages(row.ids, end)
        return scopes | {end: own.scope}

    def _messages(self, ids: list[int], first: int) -> dict[int, int]:
        """A part runs from one of the template's special tokens to the next."""
        starts = [at for at in range(first + 1, len(ids)) if ids[at] in self._delimiters]
        scopes: dict[int, int] = {}
        so_far = _hash(ids[:first])
        for start, end in pairwise([first, *starts, len(ids)]):
            as_replied = self._replies.get(self._reply_key(so_far, ids[start:end]))
            so_far.update(array("q", ids[start:end]))
            scopes |= as_replied or {start: _scope(so_far)}
        return scopes

    def _reply_key(self, before: hashlib.blake2b, part: Sequence[int], rest: str = "") -> int:
        """By its text, as a reply may come back trimmed, or in other tokens than were generated."""
        if not isinstance(self.model, LanguageModel):
            return 0
        text = b"".join(map(self.model.vocabulary.spelling, part)) + rest.encode()
        key = before.copy()
        key.update(b"".join(text.split()))
        return _scope(key)

    def _preamble(self, layout: Layout, items: Input) -> Sequence[int]:
        """The ids before the texts: a template's, an instruction's, system messages' and tools'."""
        task, *chosen = layout
        probes = [[self._hidden(item, probe) for item in items] for probe in _PROBES]
        key = _scope(_hash(repr([task.manifest.template, chosen, probes[0]])))
        if (preamble := self._preambles.get(key)) is None:
            one, other = (row.ids for row in self._encode(layout, probes))
            preamble = array("q", one[: common_length(one, other)])
            self._preambles.put(key, preamble)
        return preamble

    def _encode(self, layout: Layout, inputs: Sequence[Input]) -> list[Encoded]:
        if isinstance(self.model, LanguageModel) and any(layout.template_inputs or ()):
            return [self.model.prompt(text, layout.template_inputs) for (text,) in inputs]
        return layout.task.encoder.encode(inputs, layout.instruction, layout.prompt_name)

    def _hidden(self, item: Text, probe: str) -> Text:
        if isinstance(item, str):
            return probe
        has_parts = self.model.manifest.message_format == "structured"
        content = [{"type": "text", "text": probe}] if has_parts else probe
        system = takewhile(lambda message: message["role"] == "system", item)
        return [*system, {"role": "user", "content": content}]

    @cached_property
    def _fixed_start(self) -> list[int]:
        return self.task.encoder.fixed_start()

    @cached_property
    def _delimiters(self) -> set[int]:
        tokenizer = self.model.tokenizer
        return set(tokenizer.special_ids).difference(*tokenizer.ids([_UNKNOWN_CHARACTER]))


def private_unless_scoped(rows: Sequence[Encoded]) -> list[Encoded]:
    """For one request's rows, so that a route shares nothing with others unless it says what."""
    own = {0: Owner().scope}
    return [
        row._replace(ids=with_scopes(row.ids, own))
        if row.ids and row.ids[-1] <= TOKEN_MASK
        else row
        for row in rows
    ]


class _Recent(Generic[Value]):
    """The values that were used last. Unlike lru_cache, it holds no client's text as a key."""

    def __init__(self, size: int) -> None:
        self._size, self._values, self._lock = size, dict[int, Value](), threading.Lock()

    def get(self, key: int) -> Value | None:
        if (value := self._values.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: int, value: Value) -> None:
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = value
            if len(self._values) > self._size:
                del self._values[next(iter(self._values))]


def _hash(content: str | Sequence[int]) -> hashlib.blake2b:
    if isinstance(content, str):
        return hashlib.blake2b(content.encode(), key=_SECRET, person=b"text")
    return hashlib.blake2b(array("q", content), key=_SECRET, person=b"ids")


def _scope(hashed: hashlib.blake2b) -> int:
    return int.from_bytes(hashed.digest()[:8]) % MOST_SCOPE + 1
