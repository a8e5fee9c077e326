"""EuroBERT: Llama's layers, bidirectional, under an encoder's heads."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    MaskedHead,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama

NAMES = replace(llama.NAMES, lm_head=None, masked_heads=("lm_head",), spare=("lm_head",))
RENAMED = {"out_proj": ["classifier"]}  # As the first version of its own code called it.

_FIRST = ClassificationHead("classifier", "cls", Dense("dense", "gelu"))
HEADS = {
    "bos": _FIRST,
    "mean": replace(_FIRST, pooling="mean"),
    # The mean of the tokens' logits, which is the logits of the mean of their dense layer.
    "late": replace(_FIRST, pooling="mean", pools_late=True),
}


def describe(config: Config) -> Architecture:
    defaults = {"rms_norm_eps": 1e-5, "max_position_embeddings": 8192}
    # Its own code reads clf_pooling. transformers keeps that key, and reads and adds its own.
    pooling = "classifier_pooling" if config.get("classifier_pooling") else "clf_pooling"
    return replace(
        llama.describe(Config({**defaults, **config.stored, "is_causal": False})),
        names=NAMES,
        sequence_head=config.choice(pooling, HEADS, "late"),
        token_head=ClassificationHead("classifier"),
        masked_head=MaskedHead(None, "lm_head", ("lm_head",) * config.flag("mlp_bias", False)),
        tied=False,
    )


FAMILY = Family({"eurobert": "EuroBert"}, "model", describe, RENAMED, has_auto_map=True)
