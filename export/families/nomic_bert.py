"""NomicBERT: BERT's norms, around Llama's rotary attention and gated MLP."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
    Layer,
    NormPlaces,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert, llama
from onnxruntime_ep_amx.export.rotary import read_rotary

NAMES = replace(
    llama.NAMES,
    words=bert.NAMES.words,
    token_types=bert.NAMES.token_types,
    embedding_norm=bert.NAMES.embedding_norm,
    final_norm=None,
    lm_head=None,
    masked_heads=bert.NAMES.masked_heads,
    spare=bert.NAMES.spare,
    attention_norms=NormPlaces(sum="post_attention_layernorm"),
    mlp_norms=NormPlaces(sum="post_mlp_layernorm"),
)
RENAMED = {
    "encoder.layers": ["layers"],
    "emb_ln": ["embeddings.LayerNorm"],
    "attn.Wqkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.out_proj": ["self_attn.o_proj"],
    "fc11": ["up_proj"],
    "fc12": ["gate_proj"],
    "fc2": ["down_proj"],
    "norm1": ["post_attention_layernorm"],
    "norm2": ["post_mlp_layernorm"],
}
# The checkpoints' own code has GPT-2's names for these. A config may hold either name, or both.
OLDER_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "layer_norm_eps": "layer_norm_epsilon",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "rope_theta": "rotary_emb_base",
}


def describe(stored: Config) -> Architecture:
    values = {key: stored.get(key, stored.get(older)) for key, older in OLDER_KEYS.items()}
    stored.only(**{older: values[key] for key, older in OLDER_KEYS.items()})
    values |= {"hidden_act": stored.get("hidden_act", "silu")}
    config = Config({**stored.stored, **values, "max_position_embeddings": _max_length(stored)})
    base = bert.describe(config)
    head_dim = config.size("head_dim", base.head_dim)
    theta = Config(config.section("rope_parameters")).get(
        "rope_theta", config.get("rope_theta", 1000)
    )
    # Settings of the checkpoints' own code, which transformers takes to have these values.
    config.only(activation_function="swiglu", causal=False, prenorm=False, parallel_block=False)
    config.only(qkv_proj_bias=False, mlp_fc1_bias=False, mlp_fc2_bias=False, use_rms_norm=False)
    config.only(rotary_emb_base=theta, rotary_emb_fraction=1, rotary_emb_interleaved=False)
    config.only(rotary_emb_scale_base=None, rotary_head_dim=False, moe_every_n_layers=0)
    return replace(
        base,
        names=NAMES,
        head_dim=head_dim,
        layers=[Layer(read_rotary(config, head_dim, theta=1000))] * len(base.layers),
        gated=True,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        masked_head=bert.masked_head(base.activation, norm="layer_norm"),
    )


def _max_length(config: Config) -> int:
    length = config.size("n_positions", config.get("max_position_embeddings", 2048))
    if config.get("rotary_scaling_factor"):  # Past that, the frequencies depend on the length.
        return min(length, config.size("max_trained_positions", 2048))
    return length


FAMILY = Family({"nomic_bert": "NomicBert"}, "nomic_bert", describe, RENAMED, has_auto_map=True)
