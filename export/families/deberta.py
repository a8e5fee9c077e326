"""DeBERTa-v2 and v3: BERT, where queries and keys also meet their relative positions."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnxruntime_ep_amx.export.architecture import (
    ACTIVATIONS,
    Architecture,
    ClassificationHead,
    Dense,
    Family,
    Integers,
    MaskedHead,
    RelativePositions,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import bert

QUERY, KEY, VALUE = (f"attention.self.{name}_proj" for name in ("query", "key", "value"))
NAMES = replace(
    bert.NAMES,
    qkv=(QUERY, KEY, VALUE),
    spare=("cls", "lm_predictions", "mask_predictions", "embeddings.position_embeddings"),
)


def buckets(distances: Integers, span: int, farthest: int | None) -> Integers:
    """`span` each way. With `farthest`, the outer half of them grow to reach that distance."""
    steps, near = abs(distances), span // 2
    if farthest:
        # In float32, as in transformers: a distance on a bucket's edge must fall the same way.
        ratios = np.append(np.maximum(steps, near), farthest - 1) / near
        logs = np.log(ratios.astype(np.float32).astype(np.float64)).astype(np.float32)
        grown = near + np.ceil(logs[:-1] / logs[-1] * (near - 1)).astype(np.int64)
        steps = np.where(steps <= near, steps, grown)
    return np.clip(span - np.sign(distances) * steps, 0, 2 * span - 1)


def relative_positions(config: Config, terms: list[str], max_length: int) -> RelativePositions:
    farthest = config.size("max_relative_positions", -1, least=-1)
    farthest = farthest if farthest > 0 else max_length
    grows = config.size("position_buckets", -1, least=-1) > 0
    span = config.size("position_buckets", least=2, most=2 * farthest - 3) if grows else farthest
    shared = config.flag("share_att_key")
    return RelativePositions(
        partial(buckets, span=span, farthest=farthest if grows else None),
        count=2 * span,
        table="encoder.rel_embeddings",
        norm="encoder.LayerNorm" if "layer_norm" in _parts(config, "norm_rel_ebd") else None,
        keys=(KEY if shared else "attention.self.pos_key_proj") if "c2p" in terms else None,
        queries=(QUERY if shared else "attention.self.pos_query_proj") if "p2c" in terms else None,
    )


def describe(config: Config) -> Architecture:
    base = bert.describe(Config({"layer_norm_eps": 1e-7, "type_vocab_size": 0, **config.stored}))
    config.only(conv_kernel_size=0, embedding_size=base.hidden, pooler_hidden_size=base.hidden)
    config.only(attention_head_size=base.head_dim)
    terms: list[str] = [term for term in ("c2p", "p2c") if term in _parts(config, "pos_att_type")]
    relative = terms and config.flag("relative_attention")
    pooler = Dense("pooler.dense", config.choice("pooler_hidden_act", ACTIVATIONS, "gelu"))
    return replace(
        base,
        names=NAMES
        if config.flag("position_biased_input", True)
        else replace(NAMES, positions=None),
        score_divisor=base.head_dim * (1 + len(terms)),
        relative=relative_positions(config, terms, base.max_length) if relative else None,
        sequence_head=ClassificationHead("classifier", "cls", pooler),
        masked_head=base.masked_head if config.flag("legacy", True) else _masked_head(base),
    )


def _masked_head(base: Architecture) -> MaskedHead:
    name = "lm_predictions.lm_head"
    dense = Dense(f"{name}.dense", base.activation, norm=f"{name}.LayerNorm")
    return MaskedHead(dense, NAMES.words, biases=(name,))


def _parts(config: Config, key: str) -> list[str]:
    """Of a list, or of a string such as "p2c|c2p"."""
    return [part.strip() for each in config.listed(key) for part in str(each).lower().split("|")]


FAMILY = Family({"deberta-v2": "DebertaV2"}, "deberta", describe)
