"""A token classifier: a text goes through the model in windows, and comes out as entities."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice

from onnxruntime_ep_amx.running.batching import batches
from onnxruntime_ep_amx.running.entities import Entity, find_entities, without_overlaps
from onnxruntime_ep_amx.running.language_model import LanguageModel
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS, Floats
from onnxruntime_ep_amx.text.encoding import Encoded, Input
from onnxruntime_ep_amx.text.windows import Windows


class Tagger(Model):
    @cached_property
    def windows(self) -> Windows:
        return Windows(self.encoder.tokenizer, self.max_tokens)

    def encode(
        self,
        inputs: Iterable[Input],
        instruction: str | None = None,
        prompt_name: str | None = None,
    ) -> list[Encoded]:
        super().encode([], instruction, prompt_name)  # Refuses either.
        return self.windows.encode(inputs)

    def entities(self, texts: Sequence[Encoded]) -> list[list[Entity]]:
        split = [list(self.windows.split(text)) for text in texts]
        return self.join_windows(split, self.token_scores([*chain.from_iterable(split)]))

    def join_windows(
        self, split: Sequence[Sequence[Encoded]], token_scores: Sequence[Floats]
    ) -> list[list[Entity]]:
        """Each text's entities, from its windows and the scores of all windows in turn."""
        found = (
            find_entities(window.spans, scores, self.labels)
            for window, scores in zip(chain.from_iterable(split), token_scores, strict=True)
        )
        by_text = [list(islice(found, len(its_windows))) for its_windows in split]
        return [
            each[0] if len(each) == 1 else without_overlaps(e for some in each for e in some)
            for each in by_text
        ]

    def token_scores(self, windows: Sequence[Encoded]) -> list[Floats]:
        """For each window, [tokens, labels] without its frame."""
        scores: dict[int, Floats] = {}
        rows = {index: window.ids for index, window in enumerate(windows) if window.ids}
        indices, first = list(rows), self.windows.opening
        for batch in batches(
            [*rows.values()], fused=self.manifest.fused, causal=self.manifest.causal
        ):
            logits = self._run_batch([windows[indices[each]] for each in batch])
            for each, its_logits in zip(batch, logits, strict=True):
                own = its_logits[first : first + len(windows[indices[each]].spans)]
                scores[indices[each]] = SCORE_FUNCTIONS["softmax"](own)
        nothing = self.run([])  # For an empty text, where the tokenizer adds no frame.
        return [scores.get(index, nothing) for index in range(len(windows))]


def model_class(task: str) -> type[Model]:
    classes: dict[str, type[Model]] = {"tag": Tagger, "generate": LanguageModel}
    return classes.get(task, Model)
