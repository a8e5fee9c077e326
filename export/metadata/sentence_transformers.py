"""What sentence-transformers declares of a model, as its versions 2 to 6 save it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from onnxruntime_ep_amx.export.metadata.source_model import Notices, Settings, SourceModel
from onnxruntime_ep_amx.export.metadata.st_modules import (
    MODULES_FILE,
    SETTINGS_FILE,
    Module,
    list_modules,
    torch_class,
    unsupported,
)
from onnxruntime_ep_amx.export.metadata.st_router import Routes, read_routes
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.manifest import ScoreFunction

# Before version 6, a CrossEncoder left only one of these in the model's own config.
_CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
# What each transformer_task passes on to the next module.
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
    "fill-mask": "logits",
}
_TRANSFORMERS = {"Transformer": "feature-extraction", "MLMTransformer": "fill-mask"}  # Their task.
# The classes that cut queries and documents apart, and the other model types that each reads.
_RETRIEVERS = {"SparseEncoder": (), "MultiVectorEncoder": ("ColBERT", "SentenceTransformer")}
# Arguments that change nothing for a text that runs alone in float32.
_IDLE_FOR_MODELS = ("attn_implementation", "dtype", "torch_dtype", "trust_remote_code", "use_cache")
_IDLE_FOR_TEXTS = ("padding", "padding_side", "pad_to_multiple_of", "return_tensors")


@dataclass(frozen=True)
class SentenceTransformersConfig:
    """The settings are checked when they are used: a classifier may lie on any embedder's files."""

    embeds: bool  # Or else it is a CrossEncoder.
    modules: list[Module]  # After the transformer.
    model: Settings
    transformer: Settings
    listed: bool = True  # False where modules.json is missing, and the modules were guessed.
    routes: Routes | None = None  # The other fields tell of the one for documents.

    def check(self, model_type: str | None, notices: Notices) -> None:
        transformer = self.transformer
        readable = (model_type, *_RETRIEVERS.get(model_type or "", ()))
        if self.model.get("model_type", str, model_type) not in readable:
            raise self.model.refusal("model_type")
        transformer.allow_only(
            *("query_length", "document_length") * (model_type in _RETRIEVERS),
            *("query_expansion",) * (model_type == "MultiVectorEncoder"),
            *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
            *("max_seq_length", "do_lower_case", "unpad_inputs", "backend"),
            *("model_args", "model_kwargs", "config_args", "config_kwargs"),
            *("tokenizer_args", "processor_kwargs"),
        )
        transformer.part("model_args", "model_kwargs").allow_only(*_IDLE_FOR_MODELS)
        transformer.part("config_args", "config_kwargs").allow_only(*_IDLE_FOR_MODELS)
        task = transformer.get("transformer_task", str, "feature-extraction")
        if task not in _OUTPUTS or (task == "fill-mask" and model_type != "SparseEncoder"):
            raise transformer.refusal("transformer_task")
        for modality in ("text", "message"):
            call = transformer.part("modality_config").part(modality)
            for key, plain in (("method", "forward"), ("method_output_name", _OUTPUTS[task])):
                if call.values.get(key, plain) != plain:
                    raise call.refusal(key)
        if not self.listed:
            first, *others = self.modules
            if weighted := [module.path for module in others if module.kind != "Normalize"]:
                raise AmxError(
                    f"{first.source.name} holds {weighted[0]}, but no {MODULES_FILE} to place it"
                )
            guess = f"{first.path} applies, though there is no {MODULES_FILE} to name it."
            notices.guesses.append(guess)

    def expect_task(self, task: str) -> None:
        if (own := self.transformer.get("transformer_task", str, "feature-extraction")) != task:
            raise AmxError(f"These modules need a transformer_task of {task}, and it is {own}")

    @property
    def call_length(self) -> int | None:
        length: int | None = self._call_arguments().get("max_length", int)
        return length

    @property
    def tokenizer_arguments(self) -> dict[str, Any]:
        arguments = dict(self.transformer.part("tokenizer_args", "processor_kwargs").values)
        if length := self.transformer.get("max_seq_length", int):
            arguments.setdefault("model_max_length", length)
        if length := self.call_length:
            arguments["model_max_length"] = length
        return arguments

    @property
    def lowercases(self) -> bool:
        return bool(self.transformer.get("do_lower_case", bool))

    def layout(self) -> dict[str, Any]:
        """The fields of a manifest that say how a text becomes a prompt."""
        # An embedder always has these two prompts, if only as empty ones.
        prompts = dict.fromkeys(("query", "document") if self.embeds else (), "")
        stored = self.model.get("prompts", dict[str, str | None], {})
        prompts |= {name: text or "" for name, text in stored.items()}
        if (default := self.model.get("default_prompt_name", str)) not in (None, *prompts):
            raise self.model.refusal("default_prompt_name")
        message = self.transformer.part("modality_config").part("message")
        if message.values and message.get("format", Literal["flat", "structured"]) is None:
            raise AmxError(f"The message modality in {message.where} names no format")
        return {
            "prompts": prompts,
            "default_prompt_name": default,
            "message_format": message.get("format", str),
            "keep_chat_suffix": self._chat_arguments().get("restore_suffix", bool, True),
            "dimensions": self.model.get("truncate_dim", int) if self.embeds else None,
        }

    @property
    def chat_variables(self) -> dict[str, Any]:
        arguments = self._chat_arguments()
        for key in ("continue_final_message", "chat_template"):
            if arguments.values.get(key):
                raise arguments.refusal(key)
        not_variables = ("restore_suffix", "max_length", "truncation", *_IDLE_FOR_TEXTS)
        return {key: value for key, value in arguments.values.items() if key not in not_variables}

    def activation(self, config: Settings) -> ScoreFunction | None:
        paths = (
            self.model.get("activation_fn", str),
            config.part("sentence_transformers").get("activation_fn", str),
            config.get("sbert_ce_default_activation_function", str),
        )
        if (path := next(filter(None, paths), None)) is None:
            return None
        if (name := torch_class(path)) not in ("Identity", "Sigmoid", "Tanh"):
            raise AmxError(
                f"The activation_fn {path} is not supported: Identity, Sigmoid and Tanh are"
            )
        return cast(ScoreFunction, name.lower())

    def _chat_arguments(self) -> Settings:
        return self.transformer.part("processing_kwargs").part("chat_template")

    def _call_arguments(self) -> Settings:
        """What each call of the tokenizer is given."""
        groups = self.transformer.part("processing_kwargs")
        values = {**groups.part("text").values, **groups.part("common").values}
        if self.transformer.part("modality_config").part("message").values:
            chat = self._chat_arguments().values
            values |= {key: chat[key] for key in ("max_length", "truncation") if key in chat}
        arguments = Settings(groups.where, values)
        arguments.allow_only("max_length", "truncation", "logits_to_keep", *_IDLE_FOR_TEXTS)
        arguments.get("truncation", Literal[True, "longest_first"])
        return arguments


def read_st_config(model: SourceModel) -> SentenceTransformersConfig | None:
    nothing = Settings(model.name, {})
    if source := model.holder(MODULES_FILE):
        routes = read_routes(source)
        listed = routes.document if routes else list_modules(source)
        first, *modules = listed or [Module("None", source, "")]
        settings = Settings.read(source.folder / SETTINGS_FILE)
        if model.is_static:  # Its module takes the mean, as a Pooling with no settings does.
            mean = first._replace(kind="Pooling")
            return SentenceTransformersConfig(True, [mean, *modules], settings, nothing)
        files = sorted(
            (source.folder / model.subfolder).glob("sentence_*_config.json"),
            key=lambda file: file.name != "sentence_bert_config.json",
        )
        transformer = Settings.read(files[0]) if files else nothing
        # Jina v3's own module differs only in choosing among the checkpoint's adapters.
        is_jinas = first.kind == "custom_st.Transformer" and "lora_adaptations" in model.config
        task = _TRANSFORMERS.get("Transformer" if is_jinas else first.kind)
        if task is None or Path(first.path) != Path(model.subfolder):
            raise unsupported(first)
        values = {"transformer_task": task, **transformer.values}
        embeds = settings.values.get("model_type") != "CrossEncoder"
        return SentenceTransformersConfig(
            embeds, modules, settings, Settings(transformer.where, values), routes=routes
        )
    if any(model.config.get(key) for key in _CROSS_ENCODER_KEYS) and model.logits is not None:
        return SentenceTransformersConfig(False, [], nothing, nothing)
    for kind in ("LogitScore", "Pooling"):
        if source := model.holder(f"1_{kind}/config.json"):
            return SentenceTransformersConfig(
                kind == "Pooling", _unlisted(source), nothing, nothing, listed=False
            )
    return None


def _unlisted(source: Source) -> list[Module]:
    names = sorted(folder.name for folder in source.folder.glob("[1-9]_*/"))
    return [Module(name.split("_")[1], source, name) for name in names]
