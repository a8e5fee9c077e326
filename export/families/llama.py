"""Llama: RMSNorms before the sublayers, rotary positions, grouped heads and a gated MLP."""

from collections.abc import Callable
from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    ClassificationHead,
    Family,
    Layer,
    Names,
    Norm,
    NormPlaces,
    sliding_layers,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.rotary import read_rotary
from onnxruntime_ep_amx.messages import AmxError

NAMES = Names(
    words="embed_tokens",
    final_norm="norm",
    lm_head="lm_head",
    layers="layers",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_output="self_attn.o_proj",
    attention_norms=NormPlaces(input="input_layernorm"),
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    mlp_norms=NormPlaces(input="post_attention_layernorm"),
)


def decoder(config: Config, slides: Callable[[int], bool]) -> Architecture:
    """What Llama's relatives have in common: no biases, and a window in layers that slide."""
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim, causal = config.size("head_dim", hidden // heads), config.flag("is_causal", True)
    rotary = read_rotary(config, head_dim)
    return Architecture(
        family=config.get("model_type"),
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        hidden=hidden,
        intermediate=config.size("intermediate_size"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", heads),
        head_dim=head_dim,
        max_length=config.size("max_position_embeddings", 2048),
        layers=[
            Layer(rotary, window(config.size("sliding_window", 4096), causal) if sliding else None)
            for sliding in sliding_layers(config, slides)
        ],
        norm=Norm("rms", config.positive("rms_norm_eps", 1e-6)),
        causal=causal,
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        gated=True,
        sequence_head=ClassificationHead("score", "lasttoken", bias=False),
        token_head=ClassificationHead("score", bias=config.flag("token_classification_bias", True)),
        tied=config.flag("tie_word_embeddings"),
    )


def window(size: int, causal: bool) -> int:
    """transformers counts the token itself in a causal window, and not in a bidirectional one."""
    return size if causal else size + 1


def refuse_sliding_layers(config: Config) -> None:
    if "sliding_attention" in config.listed("layer_types"):
        raise AmxError("The config's layer_types hold sliding_attention, and it has no window")


def describe(config: Config) -> Architecture:
    # transformers' Llama has no window, so a model that names one was trained by other code.
    config.only(use_sliding_window=False)
    refuse_sliding_layers(config)
    return replace(
        decoder(config, lambda index: False),
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )


FAMILY = Family({"llama": "Llama"}, "model", describe)
