"""A checkpoint, or an adapter and its base, as one config and one set of tensors."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from onnxruntime_ep_amx.export.adapter import (
    ADAPTER_CONFIG_FILE,
    read_adapter_options,
    trained_config,
)
from onnxruntime_ep_amx.export.architecture import Architecture, ClassificationHead
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import families, read_architecture, with_text_config
from onnxruntime_ep_amx.export.lora import is_merged_into, merge_adapter
from onnxruntime_ep_amx.export.metadata.st_router import transformer_folder
from onnxruntime_ep_amx.export.sources import Source, locate
from onnxruntime_ep_amx.export.static_embeddings import read_static, static_module
from onnxruntime_ep_amx.export.task_adapters import task_adapter, without_adapters
from onnxruntime_ep_amx.export.tensors import Tensor, open_tensors
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import (
    CONFIG_FILE,
    MANIFEST_KEY,
    StrPath,
    has_checkpoint_weights,
    is_exported,
    read_config,
    read_json,
)

Labelled = Literal["sequence", "token", "span"]
RevisionOf = Callable[[str], str | None]  # From a hub name to the revision to take, if any.

# Older checkpoints hold the first three, and only pretraining on images uses the last.
_BUFFERS = ("inv_freq", "position_ids", "token_type_ids", "mask_token")


@dataclass(frozen=True)
class Checkpoint:
    sources: tuple[Source, ...]  # An adapter, and then its base.
    config: dict[str, Any]
    architecture: Architecture
    tensors: dict[str, Tensor]  # By the names that Family.names_of gives.
    head_bias: bool | None = None  # Whether to apply a bias for which transformers has no place.
    subfolder: str = "."  # Of the first source, where the config and the tensors are.
    taken: set[str] = field(default_factory=set, init=False)

    @property
    def classifies(self) -> Labelled | None:
        """What the checkpoint's own head gives labels to, if it has one."""
        first, *others = Config(self.config).listed("architectures") or [None]
        if others and str(first).endswith("Model"):
            return None  # gte-multilingual is an embedder that also has a head, to weigh tokens.
        classes = str(self.config.get("architectures"))
        if "QuestionAnswering" in classes:
            return "span"
        if "TokenClassification" in classes:
            return "token"
        is_named = "SequenceClassification" in classes or "ImageClassification" in classes
        if is_named or self._holds(self._head("sequence")):
            return "sequence"
        kinds: tuple[Labelled, ...] = ("token", "span")
        return next((each for each in kinds if self._holds(self._head(each))), None)

    @property
    def is_classifier(self) -> bool:
        return self.classifies is not None

    @property
    def label_count(self) -> int:
        weights = self.tensors.get(f"{self._head(self.classifies).output}.weight")
        return weights.rows if weights else 0

    def classifier(self, labelled: Labelled) -> ClassificationHead:
        """The head that the checkpoint must have to give such labels."""
        name, head = self.sources[0].name, self._head(labelled)
        if self.classifies != labelled:
            has = f"a {self.classifies}" if self.classifies else "no"
            raise AmxError(f"This task needs a {labelled} classifier, and {name} has {has} head")
        bias = f"{head.output}.bias"
        if head.bias or bias not in self.tensors:
            return head
        if self.head_bias is None and self.tensors[bias].read().any():
            raise AmxError(
                f"{name} holds {bias}, which its training applied and transformers drops. Say "
                "which is meant: --head-bias applies it, and --no-head-bias drops it"
            )
        self.taken.add(bias)
        return replace(head, bias=bool(self.head_bias))

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self.tensors:
            source, *bases = self.sources
            hint = " and its base: PEFT saves a new module only if modules_to_save names it"
            raise AmxError(
                f"The tensor {name} is missing from {source.name}{hint if bases else ''}"
            )
        tensor = self.tensors[name]
        if tensor.shape != shape:
            raise AmxError(
                f"The tensor {name} has shape {list(tensor.shape)}, "
                f"where the config gives {list(shape)}"
            )
        self.taken.add(name)
        return tensor

    def has_tied_head(self) -> bool:
        """Some checkpoints hold a copy of the table as the head. Training may have changed one."""
        names = self.architecture.names
        words, head = (self.tensors[f"{name}.weight"] for name in (names.words, names.lm_head))
        return self.architecture.tied and (
            head is words or np.array_equal(head.read(), words.read())
        )

    def left_over(self) -> list[str]:
        """Tensors that nothing took, though they may have mattered in training."""
        names = self.architecture.names
        heads = (module for kind in get_args(Labelled) for module in self._head(kind).modules)
        spare = tuple(f"{module}." for module in (*names.spare, *heads, names.lm_head))
        unused = self.tensors.keys() - self.taken
        return sorted(
            name for name in unused if not name.startswith(spare) and not name.endswith(_BUFFERS)
        )

    def _head(self, labelled: Labelled | None) -> ClassificationHead:
        model = self.architecture
        heads = {"token": model.token_head, "span": model.span_head}
        return heads.get(labelled or "", model.sequence_head)

    def _holds(self, head: ClassificationHead) -> bool:
        return all(f"{module}.weight" in self.tensors for module in head.modules)


def open_checkpoint(
    model: StrPath,
    base: StrPath | None,
    revision: str | None,
    head_bias: bool | None = None,
    base_revision: RevisionOf | None = None,
    adapter: str | None = None,
) -> Checkpoint:
    """`base_revision` counts for an adapter that names a base on the hub, and no revision of it."""
    source = locate(model, revision)
    if (source.folder / ADAPTER_CONFIG_FILE).exists():
        if adapter is not None:
            raise AmxError(f"{model} is an adapter itself, so it takes no other")
        checkpoint = _open_adapter(source, base, base_revision)
    elif base is not None:
        raise AmxError(f"Only an adapter has a base, and {model} has no {ADAPTER_CONFIG_FILE}")
    elif static := static_module(source):
        if adapter is not None:
            raise AmxError(f"{model} has no layers, and so no adapter")
        table = read_static(source.inside(static.path))
        checkpoint = Checkpoint((source,), *table, subfolder=static.path)
    else:
        try:
            subfolder = transformer_folder(source)
            checkpoint = _open_model(source.inside(subfolder), adapter)
            checkpoint = replace(checkpoint, sources=(source,), subfolder=subfolder)
        except AmxError:
            if not is_exported(source.folder):
                _refuse_graph(source)
            raise
    return replace(checkpoint, head_bias=head_bias)


def _open_model(source: Source, adapter: str | None = None) -> Checkpoint:
    _refuse_trainer_output(source)
    config = with_text_config(read_config(source.folder))
    if MANIFEST_KEY in config:
        raise AmxError(f"{source.name} is exported already: name the checkpoint that it came from")
    architecture = read_architecture(config)
    family, stored = families()[architecture.family], open_tensors(source, "model")
    tensors: dict[str, Tensor] = {}
    for name, tensor in without_adapters(stored).items():
        tensors |= tensor.split(family.names_of(name))
    _tie(tensors, architecture, config)
    if own := task_adapter(source, Config(config), stored, adapter):
        tensors |= merge_adapter(tensors, own.tensors, own.options, architecture)
    return Checkpoint((source,), config, architecture, tensors)


def _tie(tensors: dict[str, Tensor], architecture: Architecture, config: dict[str, Any]) -> None:
    """safetensors holds a shared tensor once, under any one of its names."""
    names = architecture.names
    users = [names.words, names.lm_head] if architecture.tied else [names.words]
    spare = names.masked_heads if config.get("tie_word_embeddings", True) else ()
    copies = (tensors.get(f"{name}.weight") for name in (*users, *spare))
    if table := next(filter(None, copies), None):
        for name in users:
            tensors.setdefault(f"{name}.weight", table)


def _refuse_graph(source: Source) -> None:
    files = source.files()
    if any(file.suffix == ".onnx" for file in files) and not has_checkpoint_weights(files):
        raise AmxError(
            f"{source.name} holds an ONNX graph, and no checkpoint's weights. Fuse the graph with "
            f"`ort-amx optimize {shlex.quote(source.name)} -o FOLDER`, and use that folder"
        )


def _refuse_trainer_output(source: Source) -> None:
    """Trainer's output_dir holds a folder for each saved step, and no model of its own."""
    steps = sorted(
        source.folder.glob("checkpoint-*/"), key=lambda step: (len(step.name), step.name)
    )
    if steps and not (source.folder / CONFIG_FILE).exists():
        state = steps[-1] / "trainer_state.json"
        best = read_json(state).get("best_model_checkpoint") if state.exists() else None
        which, step = ("best", Path(str(best)).name) if best else ("last", steps[-1].name)
        raise AmxError(
            f"{source.name} holds Trainer's checkpoints, and no model of its own: name one of "
            f"them, such as the {which}, {source.folder / step}"
        )


def _open_adapter(source: Source, base: StrPath | None, revision: RevisionOf | None) -> Checkpoint:
    options = read_adapter_options(source)
    model = _open_model(_locate_base(options, revision) if base is None else locate(base))
    adapter = open_tensors(source, "adapter_model")
    beside = model.sources[0].folder.samefile(source.folder) and not _names_as_base(options, source)
    if beside and is_merged_into(model.tensors, adapter, model.architecture):
        log.warning(
            f"The weights beside the adapter in {source.name} are taken to have it merged in. "
            "If they are its untouched base, move them to a folder of their own"
        )
        return model
    changed = merge_adapter(model.tensors, adapter, options, model.architecture)
    sources = (source, *model.sources)
    config = trained_config(model.config, model.architecture, options, changed, sources)
    return Checkpoint(sources, config, read_architecture(config), model.tensors | changed)


def _names_as_base(options: dict[str, Any], source: Source) -> bool:
    named = str(options.get("base_model_name_or_path"))
    return named == source.name or Path(named).resolve() == source.folder.resolve()


def _locate_base(options: dict[str, Any], revision: RevisionOf | None) -> Source:
    name = options.get("base_model_name_or_path")
    if not name:
        raise AmxError("The adapter does not name its base model: give it with --base")
    try:
        if Path(name := str(name)).expanduser().is_dir():
            return locate(name)
        return locate(name, options.get("revision") or (revision(name) if revision else None))
    except AmxError as error:
        raise AmxError(f"Give the adapter's base model with --base: {error}") from error
