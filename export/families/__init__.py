"""The supported families. Each module here defines one, as FAMILY, and is found by being here."""

import functools
import importlib
import itertools
import pkgutil
from collections.abc import Mapping
from typing import Any

from onnxruntime_ep_amx.export.architecture import Architecture, Family
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.unsupported import own_code, unknown_class, unknown_family
from onnxruntime_ep_amx.messages import AmxError

_PRETRAINING_CLASSES = ("Model", "ForMaskedLM", "ForPreTraining")
_OF_THE_WHOLE = ("model_type", "architectures", "id2label", "label2id", "problem_type")


@functools.cache
def families() -> dict[str, Family]:
    """By model_type."""
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = (importlib.import_module(module).FAMILY for module in modules)
    return {model_type: family for family in found for model_type in family.classes}


def read_architecture(stored: Mapping[str, Any]) -> Architecture:
    """What a config says that the model computes. Anything else is refused by name."""
    config = Config(stored)
    model_type = _model_type(config)
    # FSDP trains a subclass with a name of its own, which transformers 4 saves.
    classes = [str(name).removeprefix("FSDP") for name in config.listed("architectures")]
    if model_type not in families():
        raise unknown_family(model_type, classes, families())
    for name in classes:
        if name not in _known_classes():
            raise unknown_class(name, families()[model_type].classes[model_type], _endings())
    if quantization := config.get("quantization_config"):
        raise AmxError(
            f"The config's quantization_config is not supported: {quantization}. Name the model "
            "that this one was quantized from (for an adapter, with --base)"
        )
    family = families()[model_type]
    if config.get("auto_map") and not family.has_auto_map:
        raise own_code(model_type, config.get("auto_map"))
    config.only(per_layer_config={}, pruned_heads={})
    architecture = family.describe(config)
    config.only(is_causal=architecture.causal)
    if architecture.causal:
        config.only(use_bidirectional_attention=False)
    return architecture


def with_text_config(stored: dict[str, Any]) -> dict[str, Any]:
    """A config with its text model's settings at the top, where all else looks for them."""
    config = Config(stored)
    family = families().get(_model_type(config))
    if not family or not family.has_text_config:
        return stored
    text = config.section("text_config")
    tied = config.flag("tie_word_embeddings") or Config(text).flag("tie_word_embeddings")
    settings = {key: it for key, it in text.items() if it is not None and key not in _OF_THE_WHOLE}
    return stored | settings | {"tie_word_embeddings": tied}


def _model_type(config: Config) -> str:
    """Some checkpoints keep that of the model from which their own code was derived."""
    code = config.get("auto_map")
    paths = code.values() if isinstance(code, dict) else ()
    named = {str(path).rpartition(".")[2] for path in paths}
    owners = (name for name, family in families().items() if named & {*family.own_classes})
    return next(owners, str(config.get("model_type")))


def _tasks() -> list[Any]:
    from onnxruntime_ep_amx.export.tasks import tasks  # Which build on the families.

    return list(tasks().values())


def _endings() -> list[str]:
    return [*_PRETRAINING_CLASSES, *(it for task in _tasks() for it in task.classes)]


def _known_classes() -> list[str]:
    """Of any family: checkpoints do name a relative's class, and transformers goes by the type."""
    starts = [start for family in families().values() for start in family.classes.values()]
    # A model's text half lends its name to some of its classes only.
    starts += [start.removesuffix("Text") for start in starts]
    own = [name for family in families().values() for name in family.own_classes]
    own += [name for task in _tasks() for name in task.other_classes]
    return [*own, *map("".join, itertools.product(starts, _endings()))]
