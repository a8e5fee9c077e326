"""JinaBERT, of Jina's embedders v2 and rerankers v1: BERT with ALiBi and a gated MLP."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import Activation, Architecture, Family, NormPlaces
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert
from onnxruntime_ep_amx.messages import AmxError

MODEL_TYPE = "jina_bert"  # Its configs say bert.
NAMES = replace(
    bert.NAMES,
    positions=None,
    spare=(*bert.NAMES.spare, "embeddings.position_embeddings"),
    up="mlp.gated_layers",
    down="mlp.wo",
    mlp_norms=NormPlaces(sum="mlp.layernorm"),
)
# Of the variant that jina-embeddings-v2-base-code has.
QK_NORMED = replace(
    NAMES,
    joint_qk_norms=("attention.self.layer_norm_q", "attention.self.layer_norm_k"),
    attention_norms=replace(NAMES.attention_norms, second_sum="layer_norm_1"),
    up=("mlp.gate", "mlp.up"),
    down="mlp.down_layer",
    mlp_norms=NormPlaces(sum="layer_norm_2"),
)
RENAMED = {"up_gated_layer": ["up", "gate"]}
GATES: dict[str, Activation] = {"geglu": "gelu", "reglu": "relu"}


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series for the largest power of two, and for other heads the steps between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return [2 ** (-4 * step / whole) for step in steps]


def describe(config: Config) -> Architecture:
    code = str(config.get("auto_map"))
    if "-qk-" in code and "-qk-post-norm" not in code:
        raise AmxError(
            f"The config's auto_map names a JinaBERT that is not supported: {code}. Those of "
            "jina-embeddings-v2-base-en and jina-embeddings-v2-base-code work"
        )
    config.choice("position_embedding_type", {"alibi": True}, "absolute")
    as_bert = {"model_type": MODEL_TYPE, "position_embedding_type": None}
    base = bert.describe(Config({**config.stored, **as_bert}))
    return replace(
        base,
        names=QK_NORMED if "-qk-" in code else NAMES,
        alibi_slopes=alibi_slopes(base.heads),
        activation=config.choice("feed_forward_type", GATES, "original"),
        gated=True,
        unbiased_up=True,
    )


FAMILY = Family(
    {MODEL_TYPE: "JinaBert"},
    "bert",
    describe,
    RENAMED,
    has_auto_map=True,
    own_classes=("JinaBertConfig",),
)
