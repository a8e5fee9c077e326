"""A language model as a classifier: a label's logit is the log-probability of spelling it next."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_amx.running.batching import LogitsRow, batches
from onnxruntime_ep_amx.running.kv_cache import Keep, keep_for
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scopes import shortened, without_scopes
from onnxruntime_ep_amx.running.scores import Floats, log_sum_exp
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.text.spellings import TAIL_TOKENS, Spellings, continuations
from onnxruntime_ep_amx.text.tokenizing import common_length

Path = tuple[int, ...]

# What is left of a label when longer ones take all of it, as far as float32 logits can tell.
_LEAST_SHARE = 2.0**-24
# A row runs whole, so a long label takes several. This many fit a run's logits at any vocabulary.
_MOST_ROW_POSITIONS = 128


class _Branch(NamedTuple):
    """A label's tokens, up to the last that is followed by another."""

    ids: Path
    first_position: int  # After so many of them come the first logits that no earlier branch gives.


class LabelTree:
    """The labels' tokens as a trie, numbered in preorder. Each inner node needs its logits."""

    def __init__(self, replaced: int, label_of: dict[Path, str]) -> None:
        self._replaced, self._label_of = replaced, label_of
        self._node_of: dict[Path, int] = {}
        self._shorter: dict[Path, Path] = {}  # The longest other label that a label starts with.
        self._branches: list[_Branch] = []
        parents, tokens = [-1], [-1]
        previous: Path = ()
        path = [0]  # The nodes of the previous label, from the root.
        starts: list[Path] = []  # The labels that end on that path.
        for ids in sorted(label_of):
            shared = common_length(previous, ids)
            self._add_branch(_Branch(ids[:-1], first_position=min(shared + 1, len(previous))))
            del path[shared + 1 :]
            for id in ids[shared:]:
                parents.append(path[-1])
                path.append(len(tokens))
                tokens.append(id)
            starts = [start for start in starts if len(start) <= shared]
            if starts:
                self._shorter[ids] = starts[-1]
            starts.append(ids)
            self._node_of[ids], previous = path[-1], ids

        # The children of the inner nodes lie side by side, from one bound to the next.
        self._tokens, self._children = np.array(tokens), np.argsort(parents, kind="stable")[1:]
        self._inner, counts = np.unique(parents[1:], return_counts=True)
        self._bounds = np.cumsum([0, *counts])

    @property
    def positions(self) -> int:
        return len(self._inner)

    def rows(self, prompt: list[int]) -> Iterator[LogitsRow]:
        start = shortened(prompt, len(prompt) - self._replaced)
        for ids, first_position in self._branches:
            for first in range(first_position, len(ids) + 1, _MOST_ROW_POSITIONS):
                last = min(first + _MOST_ROW_POSITIONS - 1, len(ids))
                yield LogitsRow([*start, *ids[:last]], last + 1 - first)

    def log_probabilities(self, logits: Iterator[Floats]) -> dict[str, float]:
        """Takes the logits of its rows' positions, and no more."""
        by_node = np.zeros(len(self._tokens))
        for node, (first, last), its in zip(
            self._inner, pairwise(self._bounds), logits, strict=False
        ):
            children = self._children[first:last]
            by_node[children] = by_node[node] - log_sum_exp(its) + its[self._tokens[children]]
        reached = {ids: float(by_node[node]) for ids, node in self._node_of.items()}

        # Whatever goes on to spell "card lost" does not count for "card" too.
        share = dict.fromkeys(self._label_of, 1.0)
        for ids, shorter in self._shorter.items():
            share[shorter] -= math.exp(reached[ids] - reached[shorter])

        totals = dict.fromkeys(self._label_of.values(), -math.inf)
        for ids, name in self._label_of.items():
            own = reached[ids] + math.log(max(share[ids], _LEAST_SHARE))
            totals[name] = np.logaddexp(totals[name], own)
        return totals

    def _add_branch(self, branch: _Branch) -> None:
        if branch.first_position > len(branch.ids):
            return
        if self._branches and self._branches[-1].ids == branch.ids[: branch.first_position - 1]:
            earlier = self._branches.pop()  # It goes on.
            branch = branch._replace(first_position=earlier.first_position)
        self._branches.append(branch)


class ZeroShot:
    def __init__(self, model: Model, spellings: Spellings) -> None:
        self._model, self._names = model, list(spellings)

        @functools.lru_cache(maxsize=16)
        def tree_after(tail: Path) -> LabelTree:
            return LabelTree(*continuations(model.tokenizer, tail, spellings))

        self._tree_after = tree_after
        # This also refuses labels that cannot be told apart.
        self.label_tokens = tree_after(()).positions

    def run(self, rows: Sequence[Encoded], keep: Keep | None = None) -> Floats:
        """[prompts, labels]."""
        prompts = [row.ids or [0] for row in rows]  # As PackTokens reads an empty row.
        keep = keep_for(prompts) if keep is None else keep
        logits = np.empty((len(rows), len(self._names)), np.float32)
        for batch in batches(prompts, self._model.batch_cost):
            logits[batch] = self._run_batch([prompts[index] for index in batch], keep)
        return logits

    def _run_batch(self, prompts: list[list[int]], keep: Keep) -> list[list[float]]:
        """A prompt's rows share its tokens, and the labels' common starts."""
        trees = [self._tree_after(tuple(without_scopes(it[-TAIL_TOKENS:]))) for it in prompts]
        rows = (row for tree, it in zip(trees, prompts, strict=True) for row in tree.rows(it))
        logits = chain.from_iterable(self._model.next_token_logits(rows, keep))
        found = [tree.log_probabilities(logits) for tree in trees]
        return [[its[name] for name in self._names] for its in found]
