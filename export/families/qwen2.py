"""Qwen2: Llama, with biases on q, k and v, and an optional window in its later layers."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import (
    Architecture,
    Family,
)
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama
from onnxruntime_ep_amx.export.unsupported import own_code


def describe(config: Config) -> Architecture:
    config.only(mlp_bias=False)
    windowed = config.flag("use_sliding_window") and not config.is_null("sliding_window")
    if not windowed:
        llama.refuse_sliding_layers(config)
    first = config.size("max_window_layers", 28, least=0)
    return replace(
        llama.decoder(config, lambda index: windowed and index >= first),
        max_length=config.size("max_position_embeddings", 32768),
        qkv_bias=True,
    )


def describe_as_published(config: Config) -> Architecture:
    """gte-Qwen2 and stella have a copy of transformers' code that is bidirectional by default."""
    if not (code := config.section("auto_map")):
        return describe(config)
    if not str(code.get("AutoModel")).endswith("modeling_qwen.Qwen2Model"):
        raise own_code("qwen2", code)
    return describe(Config({**config.stored, "is_causal": config.flag("is_causal")}))


FAMILY = Family({"qwen2": "Qwen2"}, "model", describe_as_published, has_auto_map=True)
