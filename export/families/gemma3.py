"""Gemma 3's text model and EmbeddingGemma: Qwen3, with norms on both sides of each sublayer."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    Family,
    Layer,
    NormPlaces,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama, qwen3
from onnxruntime_ep_amx.export.rotary import read_rotary_of

NAMES = replace(
    qwen3.NAMES,
    attention_norms=NormPlaces(input="input_layernorm", output="post_attention_layernorm"),
    mlp_norms=NormPlaces(input="pre_feedforward_layernorm", output="post_feedforward_layernorm"),
)


def describe(config: Config) -> Architecture:
    config.only(attn_logit_softcapping=None)
    head_dim, period = config.size("head_dim", 256), config.size("sliding_window_pattern", 6)
    # Its RoPE parameters are given for each type of layer, and are read below.
    shared = {
        "head_dim": head_dim,
        "rope_parameters": None,
        "rope_scaling": None,
        "hidden_act": None,
    }
    base = llama.decoder(
        Config({**config.stored, **shared}), lambda index: (index + 1) % period > 0
    )

    size, causal = config.size("sliding_window", 4096), base.causal
    if config.flag("use_bidirectional_attention"):
        size, causal = size // 2, False
    far_theta = config.positive("rope_theta", 1_000_000)
    near_theta = config.positive("rope_local_base_freq", 10_000)
    full = Layer(read_rotary_of(config, "full_attention", head_dim, far_theta))
    sliding = Layer(
        read_rotary_of(config, "sliding_attention", head_dim, near_theta, scaled=False),
        llama.window(size, causal),
    )
    capped = config.get("final_logit_softcapping") is not None
    return replace(
        base,
        names=NAMES,
        max_length=config.size("max_position_embeddings", 131_072),
        embedding_scale=base.hidden**0.5,
        layers=[sliding if layer.window else full for layer in base.layers],
        norm=replace(base.norm, gain_offset=1),
        causal=causal,
        score_divisor=config.positive("query_pre_attn_scalar", 256),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        tied=config.flag("tie_word_embeddings", True),
        logit_cap=config.positive("final_logit_softcapping") if capped else None,
    )


FAMILY = Family({"gemma3_text": "Gemma3Text"}, "model", describe)
