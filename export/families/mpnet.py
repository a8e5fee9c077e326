"""MPNet: RoBERTa, with one table of biases by distance for the scores of every layer."""

from dataclasses import replace

import numpy as np

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
    Integers,
    NormPlaces,
    RelativePositions,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert, roberta

NAMES = replace(
    bert.NAMES,
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_output="attention.attn.o",
    attention_norms=NormPlaces(sum="attention.LayerNorm"),
)


def buckets(distances: Integers) -> Integers:
    """16 each way: one for each distance below 8, and then two for each doubling."""
    far = np.maximum(abs(distances), 8)
    logarithmic = np.minimum(8 + np.log2((far / 8) ** 2).astype(np.int64), 15)
    steps = np.where(abs(distances) < 8, abs(distances), logarithmic)
    return np.where(distances > 0, 16 + steps, steps)


def describe(config: Config) -> Architecture:
    config.only(relative_attention_num_buckets=32)
    return replace(
        # Its positions go by the id 1, whichever pad id the config has.
        roberta.describe(Config({**config.stored, "pad_token_id": 1})),
        names=NAMES,
        token_types=0,
        relative=RelativePositions(buckets, 32, "encoder.relative_attention_bias", is_bias=True),
    )


FAMILY = Family({"mpnet": "MPNet"}, "mpnet", describe)
