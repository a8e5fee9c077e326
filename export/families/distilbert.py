"""DistilBERT: BERT under other names, without token types."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    MaskedHead,
    NormPlaces,
    layer_count,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert

NAMES = replace(
    bert.NAMES,
    masked_heads=("vocab_projector",),
    spare=("vocab_layer_norm", "vocab_projector", "vocab_transform"),
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_output="attention.out_lin",
    attention_norms=NormPlaces(sum="sa_layer_norm"),
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norms=NormPlaces(sum="output_layer_norm"),
)


def describe(config: Config) -> Architecture:
    as_bert = {
        "hidden_size": config.size("dim"),
        "intermediate_size": config.size("hidden_dim"),
        "num_attention_heads": config.size("n_heads"),
        "num_hidden_layers": layer_count(config, "n_layers"),
        "hidden_act": None,
        "layer_norm_eps": None,
    }
    activation = config.choice("activation", ACTIVATIONS, "gelu")
    transform = Dense("vocab_transform", activation, norm="vocab_layer_norm")
    return replace(
        bert.describe(Config({**config.stored, **as_bert})),
        names=NAMES,
        token_types=0,
        activation=activation,
        sequence_head=ClassificationHead("classifier", "cls", Dense("pre_classifier", "relu")),
        masked_head=MaskedHead(transform, "vocab_projector", biases=("vocab_projector",)),
    )


FAMILY = Family({"distilbert": "DistilBert"}, "distilbert", describe)
