"""RoBERTa, XLM-R and CamemBERT: BERT, with positions that start after the pad id."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    MaskedHead,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert

MASKED_HEAD = MaskedHead(
    Dense("lm_head.dense", "gelu", norm="lm_head.layer_norm"),
    "lm_head.decoder",
    biases=("lm_head.decoder", "lm_head"),
)


def describe(config: Config) -> Architecture:
    base, pad_id = bert.describe(config), config.size("pad_token_id", 1, least=0)
    return replace(
        base,
        position_pad_id=pad_id,
        max_length=base.max_length - pad_id - 1,
        sequence_head=ClassificationHead(
            "classifier.out_proj", "cls", Dense("classifier.dense", "tanh")
        ),
        masked_head=MASKED_HEAD,
    )


FAMILY = Family(
    {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "camembert": "Camembert"},
    "roberta",
    describe,
)
