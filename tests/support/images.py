"""Small seeded image models, saved by transformers itself, and pictures that are made here."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

# No size is a multiple of a tile.
SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6}
CONFIGS = {
    "vit": {"intermediate_size": 108, "image_size": [40, 56], "patch_size": 8},
    "dinov2": {"mlp_ratio": 2, "image_size": 63, "patch_size": 7},
}
PROCESSORS = {
    "vit": {"size": {"height": 40, "width": 56}},
    "dinov2": {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": 48},
        "crop_size": {"height": 35, "width": 45},
    },
}
LABELS = ["crane", "cat", "crane", "=dog"]


@torch.no_grad()
def randomize(model):
    """The usual gains of one, biases of zero and nearly uniform attention would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "lambda1" in name or ("norm" in name.lower() and name.endswith("weight")):
            parameter.add_(0.3 * noise)
        elif name.endswith("weight") and "_embedding." not in name:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
        else:
            parameter.copy_(0.5 * noise)
    return model.eval()


def make_image_checkpoint(folder, family, *, head=True, processor=None, **config):
    labels = {"id2label": dict(enumerate(LABELS))} if head else {}
    config = transformers.AutoConfig.for_model(family, **SIZES | CONFIGS[family] | labels | config)
    kind = transformers.AutoModelForImageClassification if head else transformers.AutoModel
    randomize(kind.from_config(config)).save_pretrained(folder)
    settings = PROCESSORS[family] if processor is None else processor
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return Path(folder)


def picture(width, height, seed=0):
    """Patches of colour with fine noise on them, so that any other filter or crop shows."""
    random = np.random.default_rng([width, height, seed])
    coarse = Image.fromarray(random.integers(200, size=(4, 5, 3), dtype=np.uint8))
    noise = random.integers(56, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(coarse.resize((width, height))) + noise)
