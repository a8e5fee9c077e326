"""ViT: a token for each patch of an image and one before them, and a LayerNorm on each input."""

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    ClassificationHead,
    Family,
    Layer,
    Names,
    Norm,
    NormPlaces,
    Patches,
    layer_count,
)
from onnxruntime_ep_amx.export.config import Config

NAMES = Names(
    words="embeddings.patch_embeddings.projection",
    positions="embeddings.position_embeddings",
    final_norm="layernorm",
    spare=("pooler",),
    layers="encoder.layer",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    attention_output="attention.output.dense",
    attention_norms=NormPlaces(input="layernorm_before"),
    up="intermediate.dense",
    down="output.dense",
    mlp_norms=NormPlaces(input="layernorm_after"),
)
# transformers 5 has other names in memory, and its adapters keep them.
ATTENTION_IN_MEMORY = {
    "q_proj": ["attention.query"],
    "k_proj": ["attention.key"],
    "v_proj": ["attention.value"],
    "o_proj": ["output.dense"],
}


def describe(config: Config, patch_size: int = 16) -> Architecture:
    config.only(num_channels=3)
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    patches = Patches(
        config.sides("patch_size", patch_size), config.sides("image_size", 224), "ViT"
    )
    head = ClassificationHead("classifier", "cls")
    return Architecture(
        family=config.get("model_type"),
        names=NAMES,
        vocab_size=0,
        hidden=hidden,
        intermediate=config.size("intermediate_size", 3072),
        heads=heads,
        kv_heads=heads,
        head_dim=config.size("head_dim", hidden // heads),
        max_length=patches.tokens(patches.image_size),
        patches=patches,
        layers=[Layer()] * layer_count(config),
        norm=Norm("layer", config.positive("layer_norm_eps", 1e-12), bias=True),
        activation=config.choice("hidden_act", ACTIVATIONS, "gelu"),
        qkv_bias=config.flag("qkv_bias", True),
        output_bias=True,
        mlp_bias=True,
        sequence_head=head,
        token_head=head,
    )


FAMILY = Family(
    {"vit": "ViT"},
    "vit",
    describe,
    renamed={
        **ATTENTION_IN_MEMORY,
        "layers": ["encoder.layer"],
        "mlp.fc1": ["intermediate.dense"],
        "mlp.fc2": ["output.dense"],
    },
)
