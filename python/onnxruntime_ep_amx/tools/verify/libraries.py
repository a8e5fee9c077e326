"""What a user would run without this package, from a raw text to its final scores."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.loading import Files

Overrides = Mapping[str, Any]


class Library(ABC):
    name: str
    tokenizer: Any
    network: Any
    lays_out_messages = False
    writes_answer = False  # After a conversation, as the assistant.
    instructs_only_queries = False  # A text without an instruction then goes in bare.
    # `scores` may leave here what it made of them, and the ids if the model ran more than once.
    answer: Any = None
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
        config = self.network.config.get_text_config()
        embeddings = getattr(self.network.base_model, "embeddings", None)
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


class SentenceTransformersLibrary(Library):
    def __init__(
        self, model: Any, files: Files, home_is_adapter: bool, transformer: Any = None
    ) -> None:
        """The `transformer` is the model's first module, unless it is given."""
        self._model, self._transformer = model, transformer or model[0]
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


def refuse_prompts(prompting: Mapping[str, str]) -> None:
    if prompting:
        raise ValueError("It declares no prompts.")
