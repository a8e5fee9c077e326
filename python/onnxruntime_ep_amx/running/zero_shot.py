"""A language model as a classifier: a label's logit is the log-probability of spelling it next."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.batching import MarkedRow
from onnxruntime_ep_amx.running.scopes import shortened, without_scopes
from onnxruntime_ep_amx.running.scores import Floats, log_sum_exp
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.spellings import TAIL_TOKENS, Spellings, continuations
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, common_length, valid_unicode

Path = tuple[int, ...]

# What is left of a label when longer ones take all of it, as far as float32 logits can tell.
_LEAST_SHARE = 2.0**-24
# A row runs whole, so a long label takes several. This many fit a run's logits at any vocabulary.
_MOST_ROW_MARKS = 128


def as_classifier(manifest: Manifest, template: str | None, spellings: Spellings) -> Manifest:
    """What the folder would say, had it been exported with this template and these labels."""
    if manifest.task == "generate":
        manifest = replace(
            manifest, task="classify", score_function="softmax", keep_chat_suffix=True
        )
    if template is None:
        return manifest
    if not isinstance(template, str):
        raise AmxError(f"A template must be a string, not {type(template).__name__}")
    variables = manifest.chat_variables | {"add_generation_prompt": False}
    return replace(manifest, template=valid_unicode(template), chat_variables=variables)


class _Branch(NamedTuple):
    """A label's tokens, up to the last that is followed by another."""

    ids: Path
    first_mark: int  # After so many of them come the first logits that no earlier branch gives.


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
            self._add_branch(_Branch(ids[:-1], first_mark=min(shared + 1, len(previous))))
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
    def marks(self) -> int:
        return len(self._inner)

    def rows(self, prompt: list[int]) -> Iterator[MarkedRow]:
        start = shortened(prompt, len(prompt) - self._replaced)
        for ids, first_mark in self._branches:
            for first in range(first_mark, len(ids) + 1, _MOST_ROW_MARKS):
                last = min(first + _MOST_ROW_MARKS - 1, len(ids))
                yield MarkedRow([*start, *ids[:last]], last + 1 - first)

    def log_probabilities(self, logits: Iterator[Floats]) -> dict[str, float]:
        """Takes the logits of its rows' marked tokens, and no more."""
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
        if branch.first_mark > len(branch.ids):
            return
        if self._branches and self._branches[-1].ids == branch.ids[: branch.first_mark - 1]:
            branch = branch._replace(first_mark=self._branches.pop().first_mark)  # It goes on.
        self._branches.append(branch)


class ZeroShot:
    def __init__(self, tokenizer: TextTokenizer, spellings: Spellings) -> None:
        self._names = list(spellings)

        @functools.lru_cache(maxsize=16)
        def tree_after(tail: Path) -> LabelTree:
            return LabelTree(*continuations(tokenizer, tail, spellings))

        self._tree_after = tree_after
        # This also refuses labels that cannot be told apart.
        self.label_tokens = tree_after(()).marks

    def logits(
        self, prompts: Sequence[list[int]], run: Callable[[Iterable[MarkedRow]], Iterator[Floats]]
    ) -> Floats:
        """[prompts, labels]. A prompt's rows share its tokens, and the labels' common starts."""
        prompts = [prompt or [0] for prompt in prompts]  # As PackTokens reads an empty row.
        trees = [self._tree_after(tuple(without_scopes(it[-TAIL_TOKENS:]))) for it in prompts]
        by_row = run(
            row for tree, prompt in zip(trees, prompts, strict=True) for row in tree.rows(prompt)
        )
        logits = chain.from_iterable(by_row)
        found = [tree.log_probabilities(logits) for tree in trees]
        return np.array([[its[name] for name in self._names] for its in found], np.float32)
