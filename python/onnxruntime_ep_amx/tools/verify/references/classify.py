"""A classifier's scores: from a CrossEncoder, a pipeline, a causal model or an embedder."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import transformers

from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.tasks.classify import ClassifySettings
from onnxruntime_ep_amx.tasks.zero_shot import kind_of
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.fitting.folder import read_head
from onnxruntime_ep_amx.tools.verify import comparison, loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import (
    Library,
    Overrides,
    SentenceTransformersLibrary,
    refuse_prompts,
)
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.own_labels import Cosines, FittedHead, ZeroShotPipeline
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.spelled_labels import OwnSpelledLabels, SpelledLabels


class Comparison(comparison.Comparison[AnyTask]):
    RERANKS: ClassVar[bool] = False  # The one score is then that of the last label.

    def open_library(self, files: Files, overrides: Overrides) -> Library:
        settings, model = self.scoring.settings, self.task.model
        if isinstance(settings, ClassifySettings) and settings.labels:
            if model.manifest.whole_vocabulary:
                instruction = self.scoring.options.instruction
                return OwnSpelledLabels(files, overrides, settings, instruction)
            if model.manifest.task == "embed":
                return Cosines(files, overrides, settings)
            return ZeroShotPipeline(files, overrides, settings, label_names(model.config))
        if overrides.get("fitted_head"):
            return FittedHead(files, overrides, read_head(model.folder))
        if labels := overrides.get("labels"):
            encode = loading.load_tokenizer(files).encode
            if any(len(encode(it, add_special_tokens=False)) > 1 for it in labels.values()):
                return SpelledLabels(files, [[it] for it in labels.values()], self.RERANKS)
            return LabelTokens(files, self.RERANKS, overrides)
        if _is_cross_encoder(files):
            return CrossEncoder(files, self.RERANKS, overrides)
        return Pipeline(files, self.RERANKS, len(self.task.labels), overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        scores = self.task.compute(encoded, self.scoring.options).results.scores
        return [Result(self._ids(row), its) for row, its in zip(encoded, scores, strict=True)]

    def _ids(self, row: Encoded) -> list[int]:
        """An NLI model's are those of all its pairs."""
        is_pairs = kind_of(self.task.model) == "NLI model" and row.related
        return [id for pair in row.related for id in pair.ids] if is_pairs else row.ids

    @staticmethod
    def label_names(task: AnyTask) -> Sequence[str]:
        return task.labels

    def agreement(self, true_labels: Sequence[int] | None) -> dict[str, str]:
        ours, theirs = np.array([[*map(self._choice, pair)] for pair in self.pairs()]).T
        lines = {"Label agreement": f"{np.mean(ours == theirs):.2%} ({sum(ours != theirs)} differ)"}
        if true_labels:
            exported, original = (np.mean(side == true_labels) for side in (ours, theirs))
            lines["Accuracy"] = f"{exported:.2%} exported, {original:.2%} original"
        return lines

    def shown(self, result: Result) -> str:
        return f"{self.task.labels[int(result.scores.argmax())]} {result.scores.max():.4f}"

    def _choice(self, result: Result) -> int:
        if len(result.scores) > 1:
            return int(result.scores.argmax())
        manifest = self.task.manifest
        function = manifest.relevance_function if self.RERANKS else manifest.score_function
        return int(result.scores[0] > (0.5 if function == "sigmoid" else 0))


class Pipeline(Library):
    name = "transformers' pipeline"

    def __init__(self, files: Files, reranks: bool, labels: int, overrides: Overrides) -> None:
        self.tokenizer = loading.load_tokenizer(files)
        bias = bool(overrides.get("head_bias"))
        self.network = loading.load_classifier(files, self.tokenizer, labels, bias)
        config = self.network.config
        # CrossEncoder would not look at a reranker's problem type.
        declared = None if reranks else config.problem_type
        config.problem_type = overrides.get("problem_type", declared)
        config.id2label = {index: str(index) for index in range(config.num_labels)}
        self._reranks = reranks
        pipeline: Any = transformers.TextClassificationPipeline
        self._pipeline = pipeline(model=self.network, tokenizer=self.tokenizer, device="cpu")

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        # In lists, as a lone pair whose second text is empty would be taken for one text.
        texts = dict(zip(("text", "text_pair"), ([t] for t in formatted.texts), strict=False))
        add = formatted.add_special_tokens
        results = self._pipeline(texts, top_k=None, truncation=True, add_special_tokens=add)
        scores = [each["score"] for each in sorted(results, key=lambda each: int(each["label"]))]
        return scores[-1:] if self._reranks else scores


class LabelTokens(Library):
    name = "transformers"
    writes_answer = True

    def __init__(self, files: Files, reranks: bool, overrides: Overrides) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
        tokens = overrides["labels"].values()
        self._ids = [self.tokenizer.encode(each, add_special_tokens=False)[0] for each in tokens]
        self._reranks, self._problem_type = reranks, overrides.get("problem_type")

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        add = formatted.add_special_tokens
        ids = self.tokenizer(*formatted.texts, truncation=True, add_special_tokens=add).input_ids
        logits = self.network(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, self._ids]
        if self._reranks and len(logits) == 2:
            logits = logits.diff()
        return apply_problem_type(logits, self._problem_type)


class CrossEncoder(SentenceTransformersLibrary):
    name = "CrossEncoder"

    def __init__(self, files: Files, reranks: bool, overrides: Overrides) -> None:
        import sentence_transformers as st

        home = files.adapter or files.model
        with loading.sentence_transformers_tokenizer(files):
            model = st.CrossEncoder(str(home), device="cpu", model_kwargs={**loading.OPTIONS})
        super().__init__(model.eval(), files, home == files.adapter)
        self._reranks, self._problem_type = reranks, overrides.get("problem_type")

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        model, identity = self._model, torch.nn.Identity()
        activation = identity if self._problem_type else model.activation_fn
        if len(formatted.texts) == 2:
            pairs, arguments = [formatted.texts], {**prompting, "show_progress_bar": False}
            scores = model.predict(
                pairs, activation_fn=activation, convert_to_tensor=True, **arguments
            )
        else:  # A filled template, or a conversation. `predict` takes only pairs.
            features = model.preprocess(formatted.texts, **self._arguments(formatted))
            scores = activation(model(features)["scores"])
        scores = scores.flatten()
        if self._problem_type or (len(scores) > 1 and isinstance(activation, torch.nn.Identity)):
            scores = apply_problem_type(scores, self._problem_type)
        return scores[-1:] if self._reranks else scores


def apply_problem_type(logits: Any, problem_type: str | None) -> Any:
    if problem_type == "regression":
        return logits
    independent = len(logits) == 1 or problem_type == "multi_label_classification"
    return logits.sigmoid() if independent else logits.softmax(0)


def _is_cross_encoder(files: Files) -> bool:
    def read(name: str) -> Any:
        file = files.nearest(name) / name
        return json.loads(file.read_bytes()) if file.exists() else {}

    if read("modules.json"):
        return bool(read("config_sentence_transformers.json").get("model_type") == "CrossEncoder")
    config = read("config.json")
    return "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
