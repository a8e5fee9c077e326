"""What a user would run without this package, from a raw text to its final scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.loading import Files

Overrides = Mapping[str, Any]


class Library(ABC):
    name: str
    tokenizer: Any
    network: Any
    lays_out_messages = False
    # A token classifier leaves here its last text's (label, start, end), and its windows' ids.
    entities: list[tuple[str, int, int]] | None = None
    ids: list[int] | None = None

    @abstractmethod
    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        """`prompting` may hold a `prompt` or a `prompt_name`."""

    def take_texts_as_they_are(self) -> None:
        """A template replaces the model's own prompts and chat template."""
        self.lays_out_messages = False

    @property
    def token_limit(self) -> int:
        """The longest text that the model has positions for."""
        config, embeddings = (
            self.network.config,
            getattr(self.network.base_model, "embeddings", None),
        )
        limit = int(getattr(config, "n_positions", config.max_position_embeddings))
        # RoBERTa's and MPNet's positions start after the pad id.
        pad_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        return limit if pad_id is None else limit - int(pad_id) - 1

    @property
    def max_tokens(self) -> int:
        return int(self.tokenizer.model_max_length)

    @max_tokens.setter
    def max_tokens(self, count: int) -> None:
        self.tokenizer.model_max_length = count


class Pipeline(Library):
    name = "transformers' pipeline"

    def __init__(self, files: Files, task: str, labels: int, overrides: Overrides) -> None:
        self.tokenizer = loading.load_tokenizer(files)
        bias = bool(overrides.get("head_bias"))
        self.network = loading.load_classifier(files, self.tokenizer, labels, bias)
        config = self.network.config
        # CrossEncoder would not look at a reranker's problem type.
        declared = None if task == "rerank" else config.problem_type
        config.problem_type = overrides.get("problem_type", declared)
        config.id2label = {index: str(index) for index in range(config.num_labels)}
        self._reranks = task == "rerank"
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

    def __init__(self, files: Files, task: str, overrides: Overrides) -> None:
        self.tokenizer, self.network = loading.load_tokenizer(files), loading.load_causal(files)
        tokens = overrides["labels"].values()
        self._ids = [self.tokenizer.encode(each, add_special_tokens=False)[0] for each in tokens]
        self._reranks, self._problem_type = task == "rerank", overrides.get("problem_type")

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        refuse_prompts(prompting)
        add = formatted.add_special_tokens
        ids = self.tokenizer(*formatted.texts, truncation=True, add_special_tokens=add).input_ids
        logits = self.network(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, self._ids]
        if self._reranks and len(logits) == 2:
            logits = logits.diff()
        return _apply_problem_type(logits, self._problem_type)


class _SentenceTransformers(Library):
    def __init__(self, model: Any, files: Files, home_is_adapter: bool) -> None:
        self._model, self._transformer = model, model[0]
        if files.adapter and not home_is_adapter:
            self._transformer.model = loading.load_adapted_trunk(files.model, files.adapter)
        if not (files.nearest("modules.json") / "modules.json").exists():
            self._transformer.modality_config = self._without_messages()  # transformers saved it.
        self.tokenizer, self.network = self._transformer.tokenizer, self._transformer.model
        self.lays_out_messages = "message" in self._transformer.modality_config

    @property
    def max_tokens(self) -> int:
        groups = self._transformer.processing_kwargs.values()
        lengths = (group["max_length"] for group in groups if "max_length" in group)
        return int(next(lengths, self._model.max_seq_length))

    @max_tokens.setter
    def max_tokens(self, count: int) -> None:
        self._model.max_seq_length = count
        for group in self._transformer.processing_kwargs.values():
            group.pop("max_length", None)

    def take_texts_as_they_are(self) -> None:
        super().take_texts_as_they_are()
        self._transformer.modality_config = self._without_messages()
        self._model.default_prompt_name = None

    def _without_messages(self) -> dict[str, Any]:
        modalities = self._transformer.modality_config
        return {name: call for name, call in modalities.items() if name != "message"}

    def _arguments(self, formatted: Formatted) -> dict[str, Any]:
        if formatted.add_special_tokens:
            return {}
        return {"processing_kwargs": {"text": {"add_special_tokens": False}}}


class SentenceTransformer(_SentenceTransformers):
    name = "SentenceTransformer"

    def __init__(self, files: Files, overrides: Overrides) -> None:
        import sentence_transformers as st

        home = files.nearest("modules.json")
        options = dict(loading.OPTIONS)
        with loading.sentence_transformers_tokenizer(files):
            model: Any = st.SentenceTransformer(str(home), device="cpu", model_kwargs=options)
        if "pooling" in overrides and not (home / "modules.json").exists():
            model[1] = type(model[1])(model[0].get_embedding_dimension(), overrides["pooling"])
        super().__init__(model, files, home == files.adapter)

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        arguments = {**prompting, **self._arguments(formatted), "show_progress_bar": False}
        return self._model.encode(formatted.texts, normalize_embeddings=True, **arguments)[0]


class CrossEncoder(_SentenceTransformers):
    name = "CrossEncoder"

    def __init__(self, files: Files, task: str, overrides: Overrides) -> None:
        import sentence_transformers as st

        home = files.adapter or files.model
        with loading.sentence_transformers_tokenizer(files):
            model = st.CrossEncoder(str(home), device="cpu", model_kwargs={**loading.OPTIONS})
        super().__init__(model.eval(), files, home == files.adapter)
        self._reranks, self._problem_type = task == "rerank", overrides.get("problem_type")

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
            scores = _apply_problem_type(scores, self._problem_type)
        return scores[-1:] if self._reranks else scores


def _apply_problem_type(logits: Any, problem_type: str | None) -> Any:
    if problem_type == "regression":
        return logits
    independent = len(logits) == 1 or problem_type == "multi_label_classification"
    return logits.sigmoid() if independent else logits.softmax(0)


def refuse_prompts(prompting: Mapping[str, str]) -> None:
    if prompting:
        raise ValueError("It declares no prompts.")
