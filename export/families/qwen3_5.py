"""Qwen3.5's text model: most layers have a gated delta rule, and the others gated attention."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
    GatedDeltaRule,
    Layer,
    convolution_taps,
    mixed_layers,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama, qwen3
from onnxruntime_ep_amx.export.rotary import read_partial_rotary

# Its checkpoints also hold a vision tower, and a layer that drafts tokens.
NAMES = replace(qwen3.NAMES, spare=("visual", "mtp"))


def describe(config: Config) -> Architecture:
    config.only(hidden_act="silu", attn_output_gate=True)
    head_dim = config.size("head_dim", 256)
    as_llama = {
        "head_dim": head_dim,
        "num_key_value_heads": config.size("num_key_value_heads", 4),
        "max_position_embeddings": config.size("max_position_embeddings", 32_768),
        **dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor")),
        **dict.fromkeys(("layer_types", "is_causal")),
    }
    base = llama.decoder(Config({**config.stored, **as_llama}), lambda index: False)
    delta_rule = GatedDeltaRule(
        convolution_taps(config, "linear_conv_kernel_dim", 4),
        key_heads=config.size("linear_num_key_heads", 16),
        value_heads=config.size("linear_num_value_heads", 32),
        key_dim=config.size("linear_key_head_dim", 128),
        value_dim=config.size("linear_value_head_dim", 128),
        projections=tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "b", "a", "z")),
        convolution="linear_attn.conv1d",
        log_rates="linear_attn.A_log",
        step_bias="linear_attn.dt_bias",
        norm="linear_attn.norm",
        output="linear_attn.out_proj",
    )
    # A text has one position on all three axes of its rotary embedding, which so is the usual one.
    attention = Layer(read_partial_rotary(config, head_dim, 0.25))
    period = config.size("full_attention_interval", 4)
    layers = mixed_layers(
        config,
        {"full_attention": attention, "linear_attention": delta_rule},
        lambda index: "linear_attention" if (index + 1) % period else "full_attention",
    )
    return replace(
        base,
        names=NAMES,
        layers=layers,
        norm=replace(base.norm, gain_offset=1),
        attention_gate=True,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )


FAMILY = Family(
    {"qwen3_5": "Qwen3_5", "qwen3_5_text": "Qwen3_5Text"},
    "model",
    describe,
    renamed={f"language_model.{name}": [name] for name in ("embed_tokens", "layers", "norm")},
    has_text_config=True,
)
