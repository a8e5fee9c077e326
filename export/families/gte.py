"""GTE, whose own code calls it `new`: NomicBERT's layer, with biases on all but gate and up."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import Architecture, Family, Layer
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert, nomic_bert, roberta
from onnxruntime_ep_amx.export.rotary import Rotary, read_rotary

NAMES = nomic_bert.NAMES
RENAMED = {
    **{f"new.{module}": [module] for module in ("embeddings", "encoder", "pooler")},
    "encoder.layer": ["layers"],
    "attention": ["self_attn"],
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "up_gate_proj": ["up_proj", "gate_proj"],
    "attn_ln": ["post_attention_layernorm"],
    "mlp_ln": ["post_mlp_layernorm"],
    "lm_head.norm": ["lm_head.layer_norm"],
}


def describe(config: Config) -> Architecture:
    # Settings of the checkpoints' own code, which transformers takes to have these values.
    config.only(position_embedding_type="rope", layer_norm_type="layer_norm")
    config.only(logn_attention_scale=False)
    defaults = {"type_vocab_size": 1, "max_position_embeddings": 8192}
    base = bert.describe(Config({**defaults, **config.stored, "position_embedding_type": None}))
    head_dim = config.size("head_dim", base.head_dim)
    return replace(
        base,
        names=NAMES,
        head_dim=head_dim,
        layers=[Layer(_rotary(config, head_dim))] * len(base.layers),
        gated=True,
        unbiased_up=True,
        masked_head=roberta.MASKED_HEAD,
    )


def _rotary(config: Config, head_dim: int) -> Rotary:
    theta = config.positive("rope_theta", 10_000 if config.get("model_type") == "new" else 160_000)
    scaling = Config(config.section("rope_scaling"))
    if scaling.get("type") != "ntk":
        return read_rotary(config, head_dim, theta)
    scaling.only(mixed_b=None)
    # Its NTK scaling holds at every length: a larger base, and then a linear scaling.
    factor = max(scaling.positive("factor"), 1)
    linear = {"type": "linear", "rope_theta": theta * factor, "factor": factor ** (2 / head_dim)}
    return read_rotary(Config({**config.stored, "rope_scaling": linear}), head_dim)


FAMILY = Family({"gte": "Gte", "new": "New"}, "gte", describe, RENAMED, has_auto_map=True)
