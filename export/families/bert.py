"""BERT: a LayerNorm after each residual sum, learned positions, and biases throughout."""

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Activation,
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    Layer,
    MaskedHead,
    Names,
    Norm,
    NormPlaces,
    layer_count,
)
from onnxruntime_ep_amx.export.config import Config

NAMES = Names(
    words="embeddings.word_embeddings",
    token_types="embeddings.token_type_embeddings",
    positions="embeddings.position_embeddings",
    embedding_norm="embeddings.LayerNorm",
    masked_heads=("cls.predictions.decoder", "lm_head.decoder"),
    spare=("cls", "lm_head", "pooler"),
    layers="encoder.layer",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_output="attention.output.dense",
    attention_norms=NormPlaces(sum="attention.output.LayerNorm"),
    up="intermediate.dense",
    down="output.dense",
    mlp_norms=NormPlaces(sum="output.LayerNorm"),
)


def masked_head(activation: Activation, norm: str = "LayerNorm") -> MaskedHead:
    name = "cls.predictions"
    dense = Dense(f"{name}.transform.dense", activation, norm=f"{name}.transform.{norm}")
    return MaskedHead(dense, f"{name}.decoder", biases=(f"{name}.decoder", name))


def describe(config: Config) -> Architecture:
    config.only(is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    return Architecture(
        family=config.get("model_type"),
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        hidden=hidden,
        intermediate=config.size("intermediate_size"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        max_length=config.size("max_position_embeddings", 512),
        token_types=config.size("type_vocab_size", 2, least=0),
        layers=[Layer()] * layer_count(config),
        norm=Norm("layer", config.positive("layer_norm_eps", 1e-12), bias=True),
        activation=activation,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        sequence_head=ClassificationHead("classifier", "cls", Dense("pooler.dense", "tanh")),
        token_head=ClassificationHead("classifier"),
        masked_head=masked_head(activation),
    )


FAMILY = Family({"bert": "Bert"}, "bert", describe)
