"""Continuous batching for generation: replies join and leave between any two runs of the model.

The model is given whole rows, and its cache finds what it has computed before. So the engine holds
no keys or values, and a reply does not depend on its neighbours.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from onnxruntime_ep_amx._native import PAGE_TOKENS
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.reply import Delta, Reply
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.scopes import Scopes, with_scopes
from onnxruntime_ep_amx.running.sessions import warn_once


@dataclass
class _Member:
    scopes: Scopes
    group: Hashable
    pages: set[int]  # Of its prompt.
    last_step: int = 0


class _Work(NamedTuple):
    reply: Reply
    row: LogitsRow
    draft: Sequence[int] = ()


class Engine:
    """One thread at a time may use it. Many engines may share a model."""

    def __init__(
        self,
        model: LanguageModel,
        *,
        prefill_tokens: int = 256,
        draft_tokens: int = 7,
        step_replies: int | None = None,
    ) -> None:
        """
        Args:
            prefill_tokens: The most tokens of prompts in one step, which the others must wait for.
            draft_tokens: The most drafted tokens in one step. Each further reply takes one away,
                since rows are nearly free only while reading the weights is what takes the time.
            step_replies: The most replies in one step. Further ones take turns with them.
        """
        self._model, self._draft_tokens, self._step_replies = model, draft_tokens, step_replies
        self._steps = 0
        # Without a cache, each piece would compute those before it again.
        self._prefill_tokens = prefill_tokens if model.cache.capacity else model.max_tokens
        self._replies: dict[Reply, _Member] = {}  # Oldest first.
        if not model.manifest.fused:
            warn_once(
                "A model that is not fused has no key-value cache, so each step computes the "
                "whole text again, which is slow"
            )

    def __len__(self) -> int:
        return len(self._replies)

    def add(
        self,
        prompt: Sequence[int],
        options: Options,
        scopes: Scopes | None = None,
        group: Hashable = None,
    ) -> Reply:
        """Every `group` gets room for its first reply before any gets room for its second."""
        reply, scopes = Reply(self._model, prompt, options), scopes or {}
        self._replies[reply] = _Member(scopes, group, _whole_pages(with_scopes(prompt, scopes)))
        return reply

    def cancel(self, reply: Reply) -> None:
        self._replies.pop(reply, None)

    def step(self, on_failure: Callable[[Reply, Exception], None] | None = None) -> list[Delta]:
        """Runs the model once. A reply that has finished has left, and after an error all have.

        With `on_failure`, a reply whose logits or grammar fail goes there, and only it leaves.
        """
        running = self._schedule()
        # A grammar may have forced all of a reply before its first step.
        deltas = [reply.delta() for reply in running if reply.finish_reason]
        running = [reply for reply in running if not reply.finish_reason]
        for reply in running:
            if reply.unread > 1 or len(reply.ids) % PAGE_TOKENS == 0:  # Once a page is enough.
                self._skip_cached(reply)
        works = [*self._decoding(running), *self._prefilling(running)]
        replies, self._replies = self._replies, {}
        logits = self._model.next_token_logits([work.row for work in works], Keep.ALL)
        for work, its_logits in zip(works, logits, strict=True):
            try:
                if work.row.logits_to_keep:
                    deltas.append(work.reply.advance(its_logits, work.draft))
            except (AmxError, RunError) as error:
                if not on_failure:
                    raise
                del replies[work.reply]
                on_failure(work.reply, error)
        self._replies = {each: its for each, its in replies.items() if not each.finish_reason}
        return deltas

    def _schedule(self) -> list[Reply]:
        """The replies of this step, in the order in which they came."""
        ranks, sizes = dict[Reply, int](), Counter[Hashable]()
        for reply, member in self._replies.items():
            ranks[reply] = sizes[member.group] = sizes[member.group] + 1
        fitting = self._fitting(sorted(ranks, key=ranks.__getitem__))
        fitting.sort(key=lambda reply: (ranks[reply], self._replies[reply].last_step))
        self._steps += 1
        for reply in fitting[: self._step_replies]:
            self._replies[reply].last_step = self._steps
        return [reply for reply, its in self._replies.items() if its.last_step == self._steps]

    def _fitting(self, replies: list[Reply]) -> list[Reply]:
        """The first of them that the cache can hold together. More would evict each other."""
        cache = self._model.cache
        room, held = cache.room, set[int]()
        for index, reply in enumerate(replies):
            pages = self._replies[reply].pages
            room -= cache.room_for(len(reply.ids) + self._draft_tokens)
            if shared := len(pages & held):
                room += PAGE_TOKENS * (shared + 1)  # A row's first tokens take two pages.
            held |= pages
            if (room < 0 or index >= cache.rows) and index and cache.capacity:
                self._warn_of_cache("some wait until others have ended")
                for waiting in replies[index:]:
                    waiting.computed = 0  # Its pages may be gone when its turn comes.
                return replies[:index]
        return replies

    def _skip_cached(self, reply: Reply) -> None:
        """An earlier turn or a neighbour may have computed a part, or another engine evicted it."""
        cache = self._model.cache
        cached = cache.cached(self._scoped(reply, reply.ids))
        if cached + PAGE_TOKENS < reply.computed and cache.stats().evicted_tokens:
            self._warn_of_cache("their tokens are computed again, which is slow")
        reply.computed = max(reply.computed, cached)

    def _decoding(self, running: list[Reply]) -> Iterator[_Work]:
        decoding = [reply for reply in running if reply.unread == 1]
        room = max(0, self._draft_tokens + 1 - len(decoding))
        for reply in decoding:
            draft = reply.draft(room)
            room -= len(draft)
            ids = self._scoped(reply, reply.ids + draft)
            yield _Work(reply, LogitsRow(ids, 1 + len(draft)), draft)

    def _prefilling(self, running: list[Reply]) -> Iterator[_Work]:
        """Prompts share a step evenly, so that a short one never waits for a long one to end."""
        waiting = sorted((each for each in running if each.unread > 1), key=lambda r: r.unread)
        room = self._prefill_tokens
        for index, reply in enumerate(waiting):
            if piece := min(reply.unread, -(-room // (len(waiting) - index))):
                room, reply.computed = room - piece, reply.computed + piece
                ids = self._scoped(reply, reply.ids[: reply.computed])
                yield _Work(reply, LogitsRow(ids, 0 if reply.unread else 1))

    def _scoped(self, reply: Reply, ids: list[int]) -> list[int]:
        scopes = self._replies[reply].scopes
        return with_scopes(ids, scopes) if scopes else ids

    def _warn_of_cache(self, effect: str) -> None:
        warn_once(
            f"The key-value cache holds {self._model.cache.capacity:,} tokens, too few for the "
            f"running replies, so {effect}: raise kv_cache_mb"
        )


def _whole_pages(ids: Sequence[int]) -> set[int]:
    """Names each full page by a hash of all ids up to its end, as rows share pages by those."""
    ends = range(PAGE_TOKENS, len(ids) + 1, PAGE_TOKENS)
    hashes = (hash(tuple(ids[end - PAGE_TOKENS : end])) for end in ends)
    return set(accumulate(hashes, lambda before, own: hash((before, own))))
