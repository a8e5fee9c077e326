"""A language model as a classifier: a label's logit is the log-probability of spelling it next."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.batching import MarkedRow
from onnxruntime_ep_amx.running.scores import Floats, log_sum_exp
from onnxruntime_ep_amx.stored.manifest import Manifest
from onnxruntime_ep_amx.text.spellings import TAIL_TOKENS, Spellings, continuations, spacing_hint
from onnxruntime_ep_amx.text.templates import template_hints
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer, valid_unicode

Path = tuple[int, ...]

# What is left of a label when longer ones take all of it, as far as float32 logits can tell.
_LEAST_SHARE = 2.0**-24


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


def hints(template: str | None, spellings: Spellings) -> list[str]:
    """What the caller has probably not meant."""
    if template is None:
        return []
    return [*filter(None, [*template_hints(template), spacing_hint(template, spellings)])]


class LabelTree:
    """The labels' tokens as a trie. Each inner node needs one vector of logits."""

    def __init__(self, replaced: int, label_of: dict[Path, str]) -> None:
        self._replaced, self._label_of = replaced, label_of
        self._children: dict[Path, list[int]] = defaultdict(list)  # Sorted, so in preorder.
        for path in sorted({ids[: end + 1] for ids in label_of for end in range(len(ids))}):
            self._children[path[:-1]].append(path[-1])
        # A row for each branch, which marks the nodes that no earlier row has.
        self._branches: list[MarkedRow] = []
        for node in map(list, self._children):
            goes_on = node and node[:-1] == self._branches[-1].ids
            self._branches.append(MarkedRow(node, self._branches.pop().marks + 1 if goes_on else 1))

    def rows(self, prompt: list[int]) -> list[MarkedRow]:
        start = prompt[: len(prompt) - self._replaced]
        return [MarkedRow(start + branch.ids, branch.marks) for branch in self._branches]

    def log_probabilities(self, logits: Iterator[Floats]) -> dict[str, float]:
        """Takes the logits of its rows' marked tokens, and no more."""
        reached: dict[Path, float] = {(): 0}
        for (node, children), its_logits in zip(self._children.items(), logits, strict=False):
            before = reached[node] - log_sum_exp(its_logits)
            reached |= {(*node, id): before + float(its_logits[id]) for id in children}

        # Whatever goes on to spell "card lost" does not count for "card" too.
        share = dict.fromkeys(self._label_of, 1.0)
        for ids in self._label_of:
            starts = (ids[:end] for end in reversed(range(1, len(ids))))
            if shorter := next((start for start in starts if start in share), None):
                share[shorter] -= math.exp(reached[ids] - reached[shorter])

        totals = dict.fromkeys(self._label_of.values(), -math.inf)
        for ids, name in self._label_of.items():
            own = reached[ids] + math.log(max(share[ids], _LEAST_SHARE))
            totals[name] = np.logaddexp(totals[name], own)
        return totals


class ZeroShot:
    def __init__(self, tokenizer: TextTokenizer, spellings: Spellings) -> None:
        self._names = list(spellings)

        @functools.lru_cache(maxsize=16)
        def tree_after(tail: Path) -> LabelTree:
            return LabelTree(*continuations(tokenizer, tail, spellings))

        self._tree_after = tree_after
        # This also refuses labels that cannot be told apart.
        self.label_tokens = sum(row.marks for row in tree_after(()).rows([]))

    def logits(
        self, prompts: Sequence[list[int]], run: Callable[[Iterable[MarkedRow]], Iterator[Floats]]
    ) -> Floats:
        """[prompts, labels]. A prompt's rows share its tokens, and the labels' common starts."""
        prompts = [prompt or [0] for prompt in prompts]  # As PackTokens reads an empty row.
        trees = [self._tree_after(tuple(prompt[-TAIL_TOKENS:])) for prompt in prompts]
        by_row = run(
            row for tree, prompt in zip(trees, prompts, strict=True) for row in tree.rows(prompt)
        )
        logits = chain.from_iterable(by_row)
        found = [tree.log_probabilities(logits) for tree in trees]
        return np.array([[its[name] for name in self._names] for its in found], np.float32)
