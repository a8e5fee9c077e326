"""ELECTRA: BERT, after a projection if its embeddings are narrower than its layers."""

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

NAMES = replace(
    bert.NAMES,
    masked_heads=("generator_lm_head",),
    # Checkpoints of one width may hold a projection too, which nothing has ever applied.
    spare=(
        *("discriminator_predictions", "generator_predictions", "generator_lm_head"),
        "embeddings_project",
    ),
)
MASKED_HEAD = MaskedHead(
    Dense("generator_predictions.dense", "gelu", norm="generator_predictions.LayerNorm"),
    "generator_lm_head",
    biases=("generator_lm_head",),
)


def describe(config: Config) -> Architecture:
    base, width = bert.describe(config), config.size("embedding_size", 128)
    projection = "embeddings_project" if width != base.hidden else None
    return replace(
        base,
        names=replace(NAMES, embedding_projection=projection),
        embedding_size=width,
        sequence_head=ClassificationHead(
            "classifier.out_proj", "cls", Dense("classifier.dense", "gelu")
        ),
        masked_head=MASKED_HEAD,
    )


FAMILY = Family({"electra": "Electra"}, "electra", describe)
