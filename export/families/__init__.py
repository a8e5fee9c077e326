"""The supported families. Each module here defines one, as FAMILY, and is found by being here."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from onnxruntime_ep_amx.export.architecture import Architecture, Family
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.messages import AmxError

_PRETRAINING_CLASSES = ("Model", "ForMaskedLM", "ForPreTraining")


@functools.cache
def families() -> dict[str, Family]:
    """By model_type."""
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = (importlib.import_module(module).FAMILY for module in modules)
    return {model_type: family for family in found for model_type in family.classes}


def read_architecture(stored: Mapping[str, Any]) -> Architecture:
    """What a config says that the model computes. Anything else is refused by name."""
    config = Config(stored)
    model_type = str(config.get("model_type"))
    # FSDP trains a subclass with a name of its own, which transformers 4 saves.
    classes = [str(name).removeprefix("FSDP") for name in config.listed("architectures")]
    if model_type not in families() or any(name not in _known_classes() for name in classes):
        raise AmxError(
            f"The architecture {classes} (model_type {model_type}) is not supported. These are, as "
            f"a bare model, a language model or a classifier: {', '.join(sorted(families()))}"
        )
    if quantization := config.get("quantization_config"):
        raise AmxError(
            f"The config's quantization_config is not supported: {quantization}. Name the model "
            "that this one was quantized from (for an adapter, with --base)"
        )
    family = families()[model_type]
    if not family.has_auto_map:
        config.only(auto_map={})  # The checkpoint's own code may compute anything.
    config.only(per_layer_config={}, pruned_heads={})
    architecture = family.describe(config)
    config.only(is_causal=architecture.causal)
    if architecture.causal:
        config.only(use_bidirectional_attention=False)
    return architecture


def _known_classes() -> list[str]:
    """Of any family: checkpoints do name a relative's class, and transformers goes by the type."""
    from onnxruntime_ep_amx.export.tasks import tasks  # Which build on the families.

    endings = [*_PRETRAINING_CLASSES, *(it for task in tasks().values() for it in task.classes)]
    starts = [start for family in families().values() for start in family.classes.values()]
    # A model's text half lends its name to some of its classes only.
    starts += [start.removesuffix("Text") for start in starts]
    return [start + ending for start in starts for ending in endings]
