"""LFM2: Qwen3's layer under other names, in most of which a short convolution mixes the tokens."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
    NormPlaces,
    ShortConvolution,
    convolution_taps,
    mixed_layers,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama

NAMES = replace(
    llama.NAMES,
    final_norm="embedding_norm",
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_output="self_attn.out_proj",
    attention_norms=NormPlaces(input="operator_norm"),
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    mlp_norms=NormPlaces(input="ffn_norm"),
)


def describe(config: Config) -> Architecture:
    config.only(conv_bias=False)
    as_llama = {
        "intermediate_size": _mlp_width(config),
        "num_key_value_heads": config.size("num_key_value_heads", 8),
        "max_position_embeddings": config.size("max_position_embeddings", 128_000),
        "rope_theta": config.positive("rope_theta", 1_000_000),
        "rms_norm_eps": config.positive("norm_eps", 1e-5),
        "tie_word_embeddings": config.flag(
            "tie_embedding", config.flag("tie_word_embeddings", True)
        ),
        "hidden_act": None,
        "layer_types": None,
        "is_causal": None,
    }
    base = llama.decoder(Config({**config.stored, **as_llama}), lambda index: False)
    convolution = ShortConvolution(
        convolution_taps(config, "conv_L_cache", 3),
        base.hidden,
        projection="conv.in_proj",
        convolution="conv.conv",
        output="conv.out_proj",
    )
    attends_in_all = config.get("full_attn_idxs") is None
    attending = range(len(base.layers)) if attends_in_all else config.listed("full_attn_idxs")
    layers = mixed_layers(
        config,
        {"full_attention": base.layers[0], "conv": convolution},
        lambda index: "full_attention" if index in attending else "conv",
    )
    return replace(base, names=NAMES, layers=layers)


def _mlp_width(config: Config) -> int:
    width = config.size("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = int(2 * width / 3)
    if config.is_null("block_ffn_dim_multiplier"):
        return width
    width = int(config.positive("block_ffn_dim_multiplier", 1) * width)
    return width + -width % config.size("block_multiple_of", 256)


FAMILY = Family({"lfm2": "Lfm2"}, "model", describe)
