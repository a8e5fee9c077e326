"""ModernBERT: LayerNorms before the sublayers, GeGLU, and a window in two layers of three."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    Layer,
    MaskedHead,
    Names,
    Norm,
    NormPlaces,
    sliding_layers,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.pooling import PoolingMode
from onnxruntime_ep_amx.export.rotary import read_rotary_of

NAMES = Names(
    words="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    final_norm="final_norm",
    masked_heads=("decoder",),
    spare=("decoder", "head"),
    layers="layers",
    qkv="attn.Wqkv",
    attention_output="attn.Wo",
    attention_norms=NormPlaces(input="attn_norm"),
    up="mlp.Wi",
    down="mlp.Wo",
    mlp_norms=NormPlaces(input="mlp_norm"),
)
POOLINGS: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean"}


def describe(config: Config) -> Architecture:
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = hidden // heads
    far_theta = config.positive("global_rope_theta", 160_000)
    # Where the local base is null, the model was trained with the global one.
    near_theta = config.positive(
        "local_rope_theta", far_theta if config.is_null("local_rope_theta") else 10_000
    )
    full = Layer(read_rotary_of(config, "full_attention", head_dim, far_theta))
    sliding = Layer(
        read_rotary_of(config, "sliding_attention", head_dim, near_theta),
        window=config.size("local_attention", 128) // 2 + 1,
    )
    period = config.size("global_attn_every_n_layers", 3)
    first, *others = (
        sliding if slides else full
        for slides in sliding_layers(config, lambda index: index % period > 0)
    )
    activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
    dense = Dense("head.dense", activation, config.flag("classifier_bias"), norm="head.norm")
    return Architecture(
        family=config.get("model_type"),
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        hidden=hidden,
        intermediate=config.size("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
        max_length=config.size("max_position_embeddings", 8192),
        layers=[replace(first, normed_input=False), *others],
        norm=Norm("layer", config.positive("norm_eps", 1e-5), bias=config.flag("norm_bias")),
        activation=config.choice("hidden_activation", ACTIVATIONS, "gelu"),
        gated=True,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        sequence_head=ClassificationHead(
            "classifier", config.choice("classifier_pooling", POOLINGS, "cls"), dense
        ),
        token_head=ClassificationHead("classifier", dense=dense),
        masked_head=MaskedHead(dense, "decoder", ("decoder",) * config.flag("decoder_bias", True)),
        span_head=ClassificationHead("classifier", dense=dense),
    )


FAMILY = Family({"modernbert": "ModernBert"}, "model", describe)
