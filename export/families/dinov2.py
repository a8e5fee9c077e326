"""DINOv2: ViT with a learned factor on each sublayer's output, for images of any size."""

from dataclasses import replace

from onnxruntime_ep_amx.export.architecture import Architecture, Family, Norm, NormPlaces
from onnxruntime_ep_amx.export.config import Config
from onnxruntime_ep_amx.export.families import vit

NAMES = replace(
    vit.NAMES,
    attention_norms=NormPlaces(input="norm1", factor="layer_scale1.lambda1"),
    up="mlp.fc1",
    down="mlp.fc2",
    mlp_norms=NormPlaces(input="norm2", factor="layer_scale2.lambda1"),
)
SWIGLU_NAMES = replace(NAMES, up=("mlp.gate_proj", "mlp.up_proj"), down="mlp.down_proj")


def describe(config: Config) -> Architecture:
    model, gated = vit.describe(config, patch_size=14), config.flag("use_swiglu_ffn")
    assert model.patches
    width = int(model.hidden * config.positive("mlp_ratio", 4))
    return replace(
        model,
        names=SWIGLU_NAMES if gated else NAMES,
        intermediate=(width * 2 // 3 + 7) // 8 * 8 if gated else width,
        patches=replace(model.patches, processor="Bit", interpolates=True, classifies_mean=True),
        norm=Norm("layer", config.positive("layer_norm_eps", 1e-6), bias=True),
        activation="silu" if gated else model.activation,
        gated=gated,
    )


FAMILY = Family(
    {"dinov2": "Dinov2"},
    "dinov2",
    describe,
    renamed={
        **vit.ATTENTION_IN_MEMORY,
        "weights_in": ["gate_proj", "up_proj"],
        "weights_out": ["down_proj"],
    },
)
