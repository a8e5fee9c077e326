"""A token classifier: a text goes through the model in windows, and comes out as entities."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET, batches
from onnxruntime_ep_amx.running.entities import Entity, find_entities, without_overlaps
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.schemes import Tag, read_tags
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.text.encoding import Encoded, Input
from onnxruntime_ep_amx.text.windows import Window, Windows

_ROUND_TOKENS = 8 * TOKEN_BUDGET  # So that few batches are only partly full.


class Tagger(Model):
    @cached_property
    def windows(self) -> Windows:
        return Windows(self.encoder.tokenizer, self.max_tokens)

    @cached_property
    def tags(self) -> list[Tag]:
        return read_tags(self.labels)

    def encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Encoded]:
        super().encode([], instruction, prompt_name)  # Refuses either.
        return self.windows.encode(inputs)

    def entities(self, texts: Sequence[Encoded]) -> list[list[Entity]]:
        return self.tag(texts).entities()

    def tag(self, texts: Sequence[Encoded]) -> "Tagging":
        tagging = Tagging(self, texts)
        while rows := tagging.next_round():
            tagging.take(self.token_scores(rows))
        return tagging

    def token_scores(self, rows: Sequence[Encoded]) -> list[Floats]:
        """For each window, [tokens, labels] without its frame."""
        # An empty text has no tokens, if the tokenizer adds no frame.
        scores = [np.empty((0, self.width), np.float32)] * len(rows)
        indices = [index for index, row in enumerate(rows) if row.ids]
        fused, causal = self.manifest.fused, self.manifest.causal
        for batch in batches([rows[index].ids for index in indices], fused=fused, causal=causal):
            batch = [indices[each] for each in batch]
            logits = self._run_batch([rows[index] for index in batch])
            for index, its_logits in zip(batch, logits, strict=True):
                own = its_logits[self.windows.own_tokens(rows[index])]
                scores[index] = SCORE_FUNCTIONS["softmax"](own)
        return scores


class Tagging:
    """Texts on their way to entities. Only one round's windows exist at a time."""

    def __init__(self, tagger: Tagger, texts: Sequence[Encoded]) -> None:
        self._tags = tagger.tags
        self._unread = (
            (index, window)
            for index, row in enumerate(texts)
            for window in tagger.windows.split(row.text)
        )
        self._round: list[tuple[int, Window]] = []
        self._found: list[list[Entity]] = [[] for _ in texts]
        self.tokens = 0  # Of all windows so far.

    def next_round(self) -> list[Encoded]:
        """The rows to score next, or none at the end."""
        self._round, enough = [], self.tokens + _ROUND_TOKENS
        for index, window in self._unread:
            self._round.append((index, window))
            self.tokens += len(window.row.ids)
            if self.tokens >= enough:
                break
        return [window.row for _, window in self._round]

    def take(self, token_scores: Sequence[Floats]) -> int:
        """Reads the scores of the round's rows, and says how many entities they hold."""
        count = 0
        for (index, window), scores in zip(self._round, token_scores, strict=True):
            self._found[index] += (found := find_entities(window.words, scores, self._tags))
            count += len(found)
        return count

    def entities(self) -> list[list[Entity]]:
        return [*map(without_overlaps, self._found)]


def model_class(task: str) -> type[Model]:
    classes: dict[str, type[Model]] = {"tag": Tagger, "generate": LanguageModel}
    return classes.get(task, Model)
