"""PEFT LoRA adapters, merged into their base model's tensors as those are read."""

import math
import re
from collections.abc import Mapping
from typing import Any

from onnxruntime_ep_amx.export.tensors import Floats, Tensor
from onnxruntime_ep_amx.messages import AmxError

ADAPTER_CONFIG_FILE = "adapter_config.json"

# Options that we implement, or that leave no trace in a trained adapter. PEFT turns a variant on
# by an option of its own, so any other option that is set is refused, those still to come too.
_UNDERSTOOD = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config"),
    *("exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern"),
    *("layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save"),
    *("peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision"),
    *("runtime_config", "target_modules", "task_type", "use_rslora"),
}
_IMPLEMENTED: dict[str, list[object]] = {
    "task_type": [None, "CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS"],
    # The others, such as PiSSA and LoftQ, change the base weights before training.
    "init_lora_weights": [None, True, False, "gaussian", "eva", "nora", "orthogonal"],
    "peft_type": ["LORA"],
}
_TYPES = {"alpha_pattern": dict, "rank_pattern": dict, "modules_to_save": list}
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")


def check_adapter(options: Mapping[str, Any]) -> None:
    refused = [key for key, values in _IMPLEMENTED.items() if options.get(key) not in values]
    refused += [key for key, value in options.items() if value and key not in _UNDERSTOOD]
    refused += [
        key for key, kind in _TYPES.items() if not isinstance(options.get(key), kind | None)
    ]
    if refused:
        raise AmxError(
            f"An adapter with {refused[0]} = {options.get(refused[0])} is not supported, only "
            "plain and rank-stabilised LoRA: merge it with PEFT's merge_and_unload first"
        )


def merge_adapter(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], options: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The tensors that an adapter replaces or changes, by their names in `base`."""
    changed: dict[str, Tensor] = {}
    factors: dict[str, dict[str, Tensor]] = {}
    for stored_name, tensor in adapter.items():
        name = stored_name.removeprefix("base_model.model.")
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2] or match[3]] = tensor
        else:  # Saved whole: the head, a norm, a bias or a resized embedding.
            name = name.removeprefix("model.").replace(".base_layer", "")
            if name not in base and name != "score.weight":
                raise AmxError(f"The adapter holds {stored_name}, which its base model lacks")
            changed[name] = tensor

    for module, pair in factors.items():
        name = f"{module.removeprefix('model.')}.weight"
        weight = changed.get(name) or base.get(name)
        if weight is None:
            raise AmxError(f"The adapter changes {module}, which its base model lacks")
        changed[name] = _merged(module, weight, pair, options)

    for name in _promised(base, options):
        if name not in changed:
            raise AmxError(f"The adapter's config promises {name}, which is missing from its file")
    return changed


def _merged(
    module: str, weight: Tensor, pair: Mapping[str, Tensor], options: Mapping[str, Any]
) -> Tensor:
    rank = _for_module(module, options, "r", "rank_pattern")
    alpha = _for_module(module, options, "lora_alpha", "alpha_pattern")
    scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)

    transposed = module.endswith("embed_tokens")  # An embedding is stored [inputs, outputs].
    shape = weight.shape[::-1] if transposed else weight.shape
    for factor, expected in (("A", (rank, *shape[1:])), ("B", (*shape[:1], rank))):
        if factor not in pair:
            raise AmxError(f"lora_{factor} of {module} is missing from the adapter")
        if pair[factor].shape != expected:
            raise AmxError(
                f"lora_{factor} of {module} has shape {list(pair[factor].shape)}, where its rank "
                f"and the base model give {list(expected)}"
            )

    def read() -> Floats:
        change = (scale * pair["B"].read()) @ pair["A"].read()
        return weight.read() + (change.T if transposed else change)

    return Tensor(weight.shape, read)


def _for_module(module: str, options: Mapping[str, Any], key: str, patterns_key: str) -> float:
    """The value of the first pattern that ends the module's name, or else the general one."""
    value = options.get(key)
    for pattern, special in (options.get(patterns_key) or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                value = special
                break
        except re.error as error:
            raise AmxError(f"The adapter's {patterns_key} holds {pattern!r}: {error}") from error
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise AmxError(f"The adapter's {key} must be a positive number, not {value!r}")
    return value


def _promised(base: Mapping[str, Tensor], options: Mapping[str, Any]) -> list[str]:
    """The tensors that the adapter must change, as far as its config names them plainly."""
    names = ["score.weight"] if "score" in (options.get("modules_to_save") or []) else []
    targets = options.get("target_modules")
    narrowed = options.get("exclude_modules") or options.get("layers_to_transform") is not None
    if isinstance(targets, list) and not narrowed:
        endings = tuple(f".{target}.weight" for target in targets)
        names += [name for name in base if name.endswith(endings)]
    return names
