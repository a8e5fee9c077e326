"""A checkpoint, or an adapter and its base, as one config and one set of tensors."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.export.architecture import Architecture, read_architecture
from onnxruntime_ep_amx.export.lora import ADAPTER_CONFIG_FILE, check_adapter, merge_adapter
from onnxruntime_ep_amx.export.sources import Source, locate
from onnxruntime_ep_amx.export.tensors import Tensor, open_tensors
from onnxruntime_ep_amx.folder import (
    CONFIG_FILE,
    MANIFEST_KEY,
    TOKENIZER_FILE,
    StrPath,
    read_config,
    read_json,
)
from onnxruntime_ep_amx.messages import AmxError

EMBEDDING, LM_HEAD, SCORE_HEAD = "embed_tokens.weight", "lm_head.weight", "score.weight"
_SET_FOR_TRAINING = ("id2label", "pad_token_id", "problem_type")


@dataclass(frozen=True)
class Checkpoint:
    sources: tuple[Source, ...]  # An adapter, and then its base.
    config: dict[str, Any]
    architecture: Architecture
    tensors: dict[str, Tensor]  # Without the prefix "model.", which a bare decoder lacks.
    taken: set[str] = field(default_factory=set, init=False)

    @property
    def is_classifier(self) -> bool:
        declared = "Classification" in str(self.config.get("architectures"))
        return declared or SCORE_HEAD in self.tensors

    @property
    def score_rows(self) -> int:
        return self.tensors[SCORE_HEAD].rows if SCORE_HEAD in self.tensors else 0

    def find(self, name: str) -> Path | None:
        """An adapter's own file comes before its base's."""
        files = (source.folder / name for source in self.sources)
        return next((file for file in files if file.is_file()), None)

    def tokenizer_file(self) -> Path:
        if (file := self.find(TOKENIZER_FILE)) is None:
            raise AmxError(
                f"Labels and templates need the tokenizer, and {self.sources[0].name} has no "
                f"{TOKENIZER_FILE}: save it there with the tokenizer's save_pretrained"
            )
        return file

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors:
            raise AmxError(f"The tensor {name} is missing from {self.sources[0].name}")
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise AmxError(
                f"The tensor {name} has shape {list(tensor.shape)}, "
                f"where the config gives {list(shape)}"
            )
        self.taken.add(name)
        return tensor

    def left_over(self) -> list[str]:
        """Tensors that nothing took, though they may have mattered in training."""
        unused = self.tensors.keys() - self.taken - {LM_HEAD, SCORE_HEAD}
        return sorted(name for name in unused if not name.endswith("rotary_emb.inv_freq"))


def open_checkpoint(model: StrPath, base: StrPath | None, revision: str | None) -> Checkpoint:
    source = locate(model, revision)
    if (source.folder / ADAPTER_CONFIG_FILE).exists():
        return _open_adapter(source, base)
    if base is not None:
        raise AmxError(f"Only an adapter has a base, and {model} has no {ADAPTER_CONFIG_FILE}")
    return _open_model(source)


def _open_model(source: Source) -> Checkpoint:
    config = read_config(source.folder)
    if MANIFEST_KEY in config:
        raise AmxError(f"{source.name} is exported already: name the checkpoint that it came from")
    architecture = read_architecture(config)
    stored = open_tensors(source, "model")
    tensors = {name.removeprefix("model."): tensor for name, tensor in stored.items()}
    if config.get("tie_word_embeddings") and EMBEDDING in tensors:
        tensors.setdefault(LM_HEAD, tensors[EMBEDDING])
    return Checkpoint((source,), config, architecture, tensors)


def _open_adapter(source: Source, base: StrPath | None) -> Checkpoint:
    options = read_json(source.folder / ADAPTER_CONFIG_FILE)
    check_adapter(options)
    model = _open_model(_locate_base(options) if base is None else locate(base))
    changed = merge_adapter(model.tensors, open_tensors(source, "adapter_model"), options)

    config = dict(model.config)
    if EMBEDDING in changed:
        config["vocab_size"] = changed[EMBEDDING].rows
    if SCORE_HEAD in changed or options.get("task_type") == "SEQ_CLS":
        family = model.architecture.family.capitalize()
        config["architectures"] = [f"{family}ForSequenceClassification"]
    names = config.get("id2label")
    if SCORE_HEAD in changed and isinstance(names, dict) and len(names) != changed[SCORE_HEAD].rows:
        del config["id2label"]  # Those were the labels of another head.
    # PEFT does not save what was set on the config for training, but people do, beside the adapter.
    if (source.folder / CONFIG_FILE).exists():
        trained = read_config(source.folder)
        config |= {key: trained[key] for key in _SET_FOR_TRAINING if key in trained}
    return replace(
        model,
        sources=(source, *model.sources),
        config=config,
        architecture=read_architecture(config),
        tensors=model.tensors | changed,
    )


def _locate_base(options: dict[str, Any]) -> Source:
    name = options.get("base_model_name_or_path")
    if not name:
        raise AmxError("The adapter does not name its base model: give it with --base")
    try:
        return locate(str(name), None if Path(str(name)).is_dir() else options.get("revision"))
    except AmxError as error:
        raise AmxError(f"Give the adapter's base model with --base: {error}") from error
