"""What a checkpoint's config says that the decoder computes. Anything else is refused by name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxruntime_ep_amx.export.tensors import Floats
from onnxruntime_ep_amx.messages import AmxError

Config = Mapping[str, Any]

# Each family, with the values that transformers assumes where a config is silent.
_FAMILIES: dict[str, Config] = {
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "qwen2": {"max_position_embeddings": 32768},
    "llama": {"max_position_embeddings": 2048},
}
_CLASS_ENDINGS = ("Model", "ForCausalLM", "ForSequenceClassification")
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}

# Options that change the computation, with the values that we implement.
_IMPLEMENTED: dict[str, list[object]] = {
    "auto_map": [{}],  # The checkpoint's own code, which may compute anything.
    "hidden_act": ["silu", "swish"],
    "is_causal": [True],
    "mlp_bias": [False],
    "partial_rotary_factor": [1],
    "quantization_config": [],
    "use_bidirectional_attention": [False],
}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    max_length: int
    frequencies: Floats
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool


def read_architecture(stored: Config) -> Architecture:
    family = _family(stored)
    config = {**_DEFAULTS, **_FAMILIES[family], **_without_nulls(stored)}
    # Older configs spell rope_parameters as rope_theta and rope_scaling.
    rope = config.get("rope_scaling") or config.get("rope_parameters", {})
    if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
        raise AmxError(f"These rope_parameters are not supported: {rope}")
    config |= _without_nulls(rope)

    for option, implemented in _IMPLEMENTED.items():
        if option in config and config[option] not in implemented:
            raise AmxError(f"The config's {option} is not supported: {config[option]}")
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    config = {"head_dim": hidden // heads, "num_key_value_heads": heads} | config
    head_dim, kv_heads = _size(config, "head_dim"), _size(config, "num_key_value_heads")
    if heads % kv_heads:
        raise AmxError(f"num_key_value_heads ({kv_heads}) must divide the {heads} attention heads")
    if head_dim % 2:
        raise AmxError(f"head_dim must be even, not {head_dim}")
    _refuse_sliding_window(config)

    attention_bias = bool(config.get("attention_bias"))
    return Architecture(
        family=family,
        vocab_size=_size(config, "vocab_size"),
        hidden=hidden,
        intermediate=_size(config, "intermediate_size"),
        layers=_size(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        epsilon=_positive(config, "rms_norm_eps"),
        max_length=_size(config, "max_position_embeddings"),
        frequencies=_rotary_frequencies(config, head_dim),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,
        output_bias=family != "qwen2" and attention_bias,
    )


def _family(config: Config) -> str:
    family, classes = str(config.get("model_type")), _listed(config.get("architectures"))
    known = [family.capitalize() + kind for kind in _CLASS_ENDINGS]
    if family not in _FAMILIES or any(name not in known for name in classes):
        raise AmxError(
            f"The architecture {classes} (model_type {family}) is not supported: only Qwen3, "
            "Qwen2 and Llama are, as a causal model, a sequence classifier or a bare decoder"
        )
    return family


def _refuse_sliding_window(config: Config) -> None:
    if config.get("use_sliding_window"):
        raise AmxError("A sliding window (use_sliding_window) is not supported")
    for kind in _listed(config.get("layer_types")):
        if kind != "full_attention":
            raise AmxError(f"The config's layer_types hold {kind}, which is not supported")


def _rotary_frequencies(config: Config, head_dim: int) -> Floats:
    # Rounded to float32 at the same steps as in transformers, whose rounding the model has learnt.
    exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
    powers = _positive(config, "rope_theta") ** exponents.astype(np.float64)
    frequencies: Floats = np.reciprocal(powers.astype(np.float32))

    rope_type = config.get("rope_type", config.get("type", "default"))
    if rope_type == "default":
        return frequencies
    if rope_type == "linear":
        return frequencies / _positive(config, "factor")
    if rope_type == "llama3":
        # Waves that turn often within the original context stay, and slow ones are stretched.
        turns = frequencies * _size(config, "original_max_position_embeddings") / (2 * math.pi)
        slow, fast = _positive(config, "low_freq_factor"), _positive(config, "high_freq_factor")
        kept = np.interp(turns, [slow, fast], [0, 1])
        return np.asarray(frequencies * (kept + (1 - kept) / _positive(config, "factor")), "f4")
    raise AmxError(f"The RoPE type {rope_type} is not supported: default, linear and llama3 are")


def _without_nulls(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if value is not None}


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value] if value else []


def _size(config: Config, key: str) -> int:
    value = config.get(key)
    if type(value) is not int or not 0 < value <= 2**24:
        raise AmxError(f"The config's {key} must be an integer from 1 to 2**24, not {value!r}")
    return value


def _positive(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise AmxError(f"The config's {key} must be a positive number, not {value!r}")
    return float(value)
