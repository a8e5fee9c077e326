"""Jina v3: XLM-R with rotary positions. Jina's reranker v2 has its code, and learned ones."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import Architecture, Family, Layer
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert, nomic_bert, roberta
from onnxruntime_ep_amx.export.rotary import read_rotary

MODEL_TYPE = "jina_embeddings_v3"
NAMES = replace(nomic_bert.NAMES, up="mlp.fc1", down="mlp.fc2")
RENAMED = {
    "emb_ln": ["embeddings.LayerNorm"],
    "encoder.layers": ["layers"],
    "mixer.Wqkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mixer.out_proj": ["self_attn.o_proj"],
    "norm1": ["post_attention_layernorm"],
    "norm2": ["post_mlp_layernorm"],
}
ROTATES = {"rotary": True, "absolute": False}


def describe(config: Config) -> Architecture:
    defaults = {"layer_norm_eps": 1e-5, "type_vocab_size": 1, "max_position_embeddings": 8194}
    as_roberta = {"model_type": MODEL_TYPE, "position_embedding_type": None}
    base = roberta.describe(Config({**defaults, **config.stored, **as_roberta}))
    if not config.choice("position_embedding_type", ROTATES, "rotary"):
        return replace(base, names=replace(NAMES, positions=bert.NAMES.positions))

    head_dim = config.size("head_dim", base.head_dim)
    config.only(rotary_emb_dim=head_dim, rotary_emb_interleaved=False, rotary_emb_scale_base=None)
    in_own_code = config.get("model_type") != MODEL_TYPE
    theta = config.positive("rotary_emb_base", 10_000 if in_own_code else 20_000)
    return replace(
        base,
        names=NAMES,
        head_dim=head_dim,
        max_length=config.size("max_position_embeddings", 8194),
        position_pad_id=None,
        layers=[Layer(read_rotary(config, head_dim, theta))] * len(base.layers),
    )


FAMILY = Family(
    {MODEL_TYPE: "JinaEmbeddingsV3"},
    "roberta",
    describe,
    RENAMED,
    has_auto_map=True,
    own_classes=("XLMRobertaFlashConfig", "XLMRobertaLoRA"),
)
