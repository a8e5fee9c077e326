"""An NLI model or an embedder, with labels that it was not trained on."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

from onnxruntime_ep_amx.tasks.classify import ClassifySettings
from onnxruntime_ep_amx.tools.fitting.regression import Head
from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted, Formatter
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides, refuse_prompts
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.references.embed import SentenceTransformer


class ZeroShotPipeline(Library):
    name = "transformers' zero-shot pipeline"

    def __init__(
        self, files: Files, overrides: Overrides, settings: ClassifySettings, classes: list[str]
    ) -> None:
        """`classes` are the model's own, such as entailment."""
        self.tokenizer, self._settings = loading.load_tokenizer(files), settings
        bias = bool(overrides.get("head_bias"))
        self.network = loading.load_classifier(files, self.tokenizer, len(classes), bias)
        config = self.network.config
        if not any(name.lower().startswith("entail") for name in config.label2id or ()):
            # The export named them.
            config.label2id = {name: id for id, name in enumerate(classes)}
        pipeline: Any = transformers.ZeroShotClassificationPipeline
        self._pipeline = pipeline(model=self.network, tokenizer=self.tokenizer, device="cpu")
        self.network.get_input_embeddings().register_forward_pre_hook(self._record)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        settings, self.ids = self._settings, []
        sentences = _sentences(settings, settings.template or "This example is {label}.")
        found = self._pipeline(
            formatted.texts[0],
            candidate_labels=[each for its in sentences for each in its],
            hypothesis_template="{}",
            multi_label=settings.multi_label,
        )
        score_of = dict(zip(found["labels"], found["scores"], strict=True))
        best = np.array([max(score_of[each] for each in its) for its in sentences])
        return best if settings.multi_label else best / best.sum()

    def _record(self, _module: object, arguments: Any) -> None:
        self.ids = [*(self.ids or []), *arguments[0][0].tolist()]


class Cosines(SentenceTransformer):
    def __init__(self, files: Files, overrides: Overrides, settings: ClassifySettings) -> None:
        super().__init__(files, overrides)
        self._settings, self._template = settings, overrides.get("template")
        self._has_prompts = True

    def take_texts_as_they_are(self) -> None:
        super().take_texts_as_they_are()
        self._has_prompts = False

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        labels = self._labels  # First, as the last ids that the model sees are compared.
        encode = self._model.encode_query if self._has_prompts else self._model.encode
        query = self._vector(encode, formatted, prompting)
        cosines = torch.tensor([max(query @ each for each in its) for its in labels])
        return cosines if self._settings.multi_label else (20 * cosines).softmax(0)

    @cached_property
    def _labels(self) -> list[list[Any]]:
        def vector(text: str) -> Any:
            if not self._template or "{instruction}" in self._template:
                return self._vector(self._model.encode_document, Formatted([text]), {})
            filled = Formatter(self.tokenizer, self.max_tokens).fill(self._template, [text], None)
            return self._vector(self._model.encode, filled, {})

        sentences = _sentences(self._settings, self._settings.template or "{label}")
        return [[*map(vector, its)] for its in sentences]

    def _vector(self, encode: Any, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        arguments = {**prompting, **self._arguments(formatted), "show_progress_bar": False}
        return encode(formatted.texts, normalize_embeddings=True, **arguments)[0]


class FittedHead(SentenceTransformer):
    """The head exists only in the folder, and so is taken from there."""

    def __init__(self, files: Files, overrides: Overrides, head: Head) -> None:
        super().__init__(files, overrides)
        self._head = head
        if "prompt_name" in overrides:
            self._model.default_prompt_name = overrides["prompt_name"]

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        vector = super().scores(formatted, prompting)
        return torch.tensor(self._head.weights @ vector + self._head.bias).softmax(0)


def _sentences(settings: ClassifySettings, template: str) -> list[list[str]]:
    return [[template.replace("{label}", it) for it in its] for its in settings.spellings.values()]
