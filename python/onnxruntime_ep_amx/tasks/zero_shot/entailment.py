"""An NLI model judges whether the text entails "This example is LABEL.", a pair for each label."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.tasks.base.options import TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, in_rounds
from onnxruntime_ep_amx.tasks.zero_shot.method import Method
from onnxruntime_ep_amx.tasks.zero_shot.sentences import LabelSentences
from onnxruntime_ep_amx.text.encoding import Encoded, Encoder, Input, LastQuery, Text, TextError
from onnxruntime_ep_amx.text.spellings import Spellings

DEFAULT_HYPOTHESIS = "This example is {label}."  # As in transformers' pipeline.


class EntailmentIds(NamedTuple):
    entailment: int
    contradiction: int


def entailment_ids(model: Model) -> EntailmentIds | None:
    """None unless it is a classifier of bare pairs, with a label for entailment."""
    manifest, names = model.manifest, [name.lower() for name in label_names(model.config)]
    if manifest.task not in ("classify", "rerank") or manifest.template or len(names) < 2:
        return None
    yes, no = (
        next((id for id, name in enumerate(names) if name.startswith(start)), None)
        for start in ("entail", "contra")
    )
    if yes is None:
        return None
    return EntailmentIds(yes, (-1 if yes == 0 else 0) if no is None else no)


@dataclass(frozen=True)
class _Pairs:
    """A text's rows, which are made only when their round comes."""

    encoder: Encoder
    premise: Text
    hypotheses: Sequence[str]
    options: TaskOptions

    def __iter__(self) -> Iterator[Encoded]:
        pairs = ([self.premise, each] for each in self.hypotheses)
        return iter(self.encoder.encode(pairs, self.options.instruction, self.options.prompt_name))


class Entailment(Method):
    works_between_rounds = True

    def __init__(
        self, model: Model, spellings: Spellings, template: str | None, *, multi_label: bool
    ) -> None:
        ids = entailment_ids(model)
        assert ids
        self._ids, self._multi_label = ids, multi_label
        template = DEFAULT_HYPOTHESIS if template is None else template
        self._sentences = LabelSentences(spellings, template)
        hypotheses, tokenizer = self._sentences.texts, model.tokenizer
        self.rows_per_input = len(hypotheses)
        lengths = [*map(len, tokenizer.ids(hypotheses))]
        self._longest = int(np.argmax(lengths))
        # The longer of a pair is cut first, and that must be the text.
        if max(lengths) > (most := (model.max_tokens - tokenizer.frames[2].size) // 2):
            raise AmxError(
                f"The label {self._sentences.names[self._longest]!r:.200} has {max(lengths):,} "
                f"tokens with its template, and may have {most:,}: half of what a pair may have"
            )

    def encode(
        self,
        encoder: Encoder,
        inputs: Iterable[Input],
        options: TaskOptions,
        query: LastQuery | None = None,
    ) -> list[Encoded]:
        """The pair with the longest hypothesis stands for its text, and says if that is cut."""
        hypotheses, premises = self._sentences.texts, list[Text]()
        for index, items in enumerate(inputs):
            if len(items) != 1:
                raise TextError("With labels, each input of an NLI model is one text", index)
            premises += items
        pairs = ([premise, hypotheses[self._longest]] for premise in premises)
        return [
            row._replace(related=_Pairs(encoder, premise, hypotheses, options))
            for row, premise in zip(super().encode(encoder, pairs, options), premises, strict=True)
        ]

    def logits(self, inputs: Sequence[Encoded]) -> Rounds[Floats]:
        logits, done = np.empty(len(inputs) * self.rows_per_input, np.float32), 0
        pairs = chain.from_iterable(row.related for row in inputs)
        for rows in in_rounds(pairs, lambda row: row):
            outputs = np.asarray((yield rows))
            against = outputs[:, self._ids.contradiction] if self._multi_label else 0
            logits[done : (done := done + len(rows))] = outputs[:, self._ids.entailment] - against
        return self._sentences.best_of_each_label(logits.reshape(-1, self.rows_per_input))
