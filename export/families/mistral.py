"""Mistral: Llama, with a window in every layer unless `sliding_window` is null."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import Architecture, Family
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import llama


def describe(config: Config) -> Architecture:
    config.only(attention_bias=False, mlp_bias=False)
    windowed = not config.is_null("sliding_window")
    if not windowed:
        llama.refuse_sliding_layers(config)
    return replace(
        llama.decoder(config, lambda index: windowed),
        max_length=config.size("max_position_embeddings", 131_072),
    )


FAMILY = Family({"mistral": "Mistral"}, "model", describe)
