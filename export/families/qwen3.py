"""Qwen3: Qwen2, with a norm on each head's queries and keys in place of the biases."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama, qwen2

NAMES = replace(llama.NAMES, qk_norms=("self_attn.q_norm", "self_attn.k_norm"))


def describe(config: Config) -> Architecture:
    return replace(
        qwen2.describe(Config({**config.stored, "head_dim": config.get("head_dim", 128)})),
        names=NAMES,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
    )


FAMILY = Family({"qwen3": "Qwen3"}, "model", describe)
