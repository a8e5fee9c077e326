"""A PEFT adapter's options, and the config that its model had in training."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from onnxruntime_ep_amx.export.architecture import Architecture
from onnxruntime_ep_amx.export.families import families
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.export.tensors import Tensor
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, TOKENIZER_FILE, read_config, read_json
from onnxruntime_ep_amx.text.tokenizing import load_tokenizer

ADAPTER_CONFIG_FILE = "adapter_config.json"

# Options that we implement, or that leave no trace in a trained adapter.
_UNDERSTOOD = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights"),
    *("layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern"),
    *("revision", "runtime_config", "target_modules", "task_type", "trainable_token_indices"),
    "use_rslora",
}
# PEFT's variants. The first two forms are how it names new ones, so those to come are refused too.
_VARIANT = re.compile(
    "use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias|target_parameters"
)
_IMPLEMENTED: dict[str, list[object]] = {
    "task_type": [None, "CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS", "TOKEN_CLS"],
    # The others, such as PiSSA and LoftQ, change the base weights before training.
    "init_lora_weights": [None, True, False, "gaussian", "eva", "nora", "orthogonal"],
    "peft_type": ["LORA"],
}
_TYPES = {"alpha_pattern": dict, "rank_pattern": dict, "modules_to_save": list}
_SET_FOR_TRAINING = (
    *("classifier_pooling", "clf_pooling", "id2label", "is_causal", "pad_token_id", "problem_type"),
)


def read_adapter_options(source: Source) -> dict[str, Any]:
    options = read_json(source.folder / ADAPTER_CONFIG_FILE)
    others = [key for key, value in options.items() if value and key not in _UNDERSTOOD]
    refused = [key for key, values in _IMPLEMENTED.items() if options.get(key) not in values]
    refused += filter(_VARIANT.fullmatch, others)
    refused += [
        key for key, kind in _TYPES.items() if not isinstance(options.get(key), kind | None)
    ]
    if refused:
        raise AmxError(
            f"An adapter with {refused[0]} = {options.get(refused[0])} is not supported, only "
            "plain and rank-stabilised LoRA: merge it with PEFT's merge_and_unload first"
        )
    if others:
        log.warning(
            f"Ignoring these keys of the adapter's config, as PEFT does: {', '.join(others)}"
        )
    return options


def trained_config(
    base: Mapping[str, Any],
    model: Architecture,
    options: Mapping[str, Any],
    changed: Mapping[str, Tensor],
    sources: Sequence[Source],
) -> dict[str, Any]:
    """The base's config with what training must have set on it, of which PEFT saves nothing."""
    config = dict(base)
    if words := changed.get(f"{model.names.words}.weight"):
        config["vocab_size"] = words.rows

    # Without a task_type, PEFT notes the model's class.
    tags = options.get("task_type") == "TOKEN_CLS" or "TokenClass" in str(
        options.get("auto_mapping")
    )
    head = model.token_head if tags else model.sequence_head
    weights = changed.get(f"{head.output}.weight")
    if weights or tags or options.get("task_type") == "SEQ_CLS":
        start = families()[model.family].classes[model.family]
        config["architectures"] = [f"{start}For{'Token' if tags else 'Sequence'}Classification"]
        if head.pooling == "lasttoken" and not (sources[0].folder / CONFIG_FILE).exists():
            # Batches need a pad id, so training gives the config that of its tokenizer.
            searched = sources if config.get("pad_token_id") is None else sources[:1]
            ids = (id for source in searched if (id := _pad_id(source)) is not None)
            config["pad_token_id"] = next(ids, config.get("pad_token_id"))
    names = config.get("id2label")
    if weights and isinstance(names, dict) and len(names) != weights.rows:
        del config["id2label"]  # Those were the labels of another head.

    # People do save the config, beside the adapter.
    if (sources[0].folder / CONFIG_FILE).exists():
        saved = read_config(sources[0].folder)
        config |= {key: saved[key] for key in _SET_FOR_TRAINING if key in saved}
    return config


def _pad_id(source: Source) -> int | None:
    files = [source.folder / name for name in ("tokenizer_config.json", "special_tokens_map.json")]
    tokens = (read_json(file).get("pad_token") for file in files if file.exists())
    token = next(filter(None, tokens), None)
    if token is None or not (source.folder / TOKENIZER_FILE).exists():
        return None
    text = token.get("content") if isinstance(token, dict) else token
    id: int | None = load_tokenizer(source.folder / TOKENIZER_FILE).token_to_id(str(text))
    return id
