"""CLIP, SigLIP and GLiNER, exported and called by their own libraries.

These need the environment that has Optimum.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnxruntime as ort
import torch
from huggingface_hub import hf_hub_download

from bench.integration.libraries import MINILM

transformers: Any = import_module("transformers")  # Version 4, and mypy sees the types of 5.

Sizes = Mapping[str, Any]
Edit = Callable[[Any], object]
# From texts and Pillow images to what the graph gave for them.
Program = Callable[[Sequence[str], Sequence[Any]], list[Any]]

PUBLISHED: Sizes = {}
LABELS = ["person", "organization", "location", "date", "product"]
FASTEMBED_NAMES = {
    ("clip", "text"): "Qdrant/clip-ViT-B-32-text",
    ("clip", "vision"): "Qdrant/clip-ViT-B-32-vision",
    ("siglip", "text"): "google/siglip2-base-patch16-224",
    ("siglip", "vision"): "google/siglip2-base-patch16-224",
}
_BY_PLACE = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
_TEXT_OUTPUTS = {"text_embeds": {0: "batch"}, "last_hidden_state": _BY_PLACE["input_ids"]}
_VISION_OUTPUTS = {"image_embeds": {0: "batch"}}
_DEBERTA_V3_BASE = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "vocab_size": 30522,  # MiniLM's, as random weights take any tokenizer.
    "relative_attention": True,
    "position_buckets": 256,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}


def export_published(folder: Path, name: str) -> None:
    kinds = transformers.AutoModel, transformers.AutoTokenizer, transformers.AutoImageProcessor
    _export_towers(folder, *(kind.from_pretrained(name) for kind in kinds))
    # fastembed needs it, and transformers 4 has no fast tokenizer for SigLIP to save one.
    hf_hub_download(name, "tokenizer.json", local_dir=folder / "text")


def export_random(
    folder: Path, family: str, text: Sizes = PUBLISHED, vision: Sizes = PUBLISHED, edit: Edit = id
) -> None:
    """By default in the shape of CLIP ViT-B/32 or of SigLIP base."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.sep_token_id, **text}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(vision))
    config.text_config.pad_token_id = tokenizer.pad_token_id
    tokenizer.model_max_length = config.text_config.max_position_embeddings
    edit(model := transformers.AutoModel.from_config(config).eval())
    side = config.vision_config.image_size
    if family == "clip":
        processor = transformers.CLIPImageProcessor(size=side, crop_size=side)
    else:
        processor = transformers.SiglipImageProcessor(size={"height": side, "width": side})
    _export_towers(folder, model, tokenizer, processor)


def _export_towers(folder: Path, model: Any, *preprocessors: Any) -> None:
    """Both in one graph, and in `text/` and `vision/` one each, as fastembed has them."""
    from optimum.exporters.onnx import export, model_configs, onnx_export_from_model

    task = "zero-shot-image-classification"
    onnx_export_from_model(model, folder, task=task, do_validation=False, no_post_process=True)
    if is_clip := model.config.model_type == "clip":
        kinds = transformers.CLIPTextModelWithProjection, transformers.CLIPVisionModelWithProjection

        class Text(model_configs.CLIPTextWithProjectionOnnxConfig):  # type: ignore[misc]
            inputs = _BY_PLACE
            outputs = _TEXT_OUTPUTS

        class Vision(model_configs.CLIPVisionModelOnnxConfig):  # type: ignore[misc]
            outputs = _VISION_OUTPUTS

        exports = Text, Vision
    else:
        kinds = transformers.SiglipTextModel, transformers.SiglipVisionModel
        exports = model_configs.SiglipTextOnnxConfig, model_configs.SiglipVisionModelOnnxConfig
    for name, kind, onnx_config in zip(("text", "vision"), kinds, exports, strict=True):
        with torch.device("meta"):
            tower = kind(getattr(model.config, f"{name}_config")).eval()
        for part, _ in tower.named_children():
            setattr(tower, part, getattr(model, part))
        file = folder / name / ("model.onnx" if is_clip else f"onnx/{name}_model.onnx")
        export(tower, onnx_config(tower.config), file, disable_dynamic_axes_fix=True)
    for each in (folder, folder / "text", folder / "vision"):
        for preprocessor in preprocessors:
            preprocessor.save_pretrained(each)


def export_gliner(
    folder: Path, encoder: Sizes = PUBLISHED, edit: Edit = id, **settings: Any
) -> None:
    """With seeded random weights, by default in the shape of gliner_medium-v2.1."""
    from gliner import GLiNER

    torch.manual_seed(0)
    backbone = folder / "backbone"
    transformers.DebertaV2Config(**{**_DEBERTA_V3_BASE, **encoder}).save_pretrained(backbone)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(backbone)
    config = {"model_name": str(backbone), "hidden_size": 512, "span_mode": "markerV0"} | settings
    model = GLiNER.from_config(config, backbone_from_pretrained=False)
    edit(model.model)
    model.export_to_onnx(folder)


def open_gliner(folder: Path, threads: int) -> Program:
    from gliner import GLiNER

    model = GLiNER.from_pretrained(folder, load_onnx_model=True, session_options=_options(threads))

    def run(texts: Sequence[str], _: Sequence[Any]) -> list[Any]:
        with patch.object(model, "decode_batch", wraps=model.decode_batch) as decode:
            # Random weights score many spans over 0.5, where trained ones leave few to decode.
            model.inference(texts, LABELS, threshold=0.999)
        return [np.asarray(call.args[0].logits) for call in decode.call_args_list]

    return run


def open_optimum(folder: Path, threads: int) -> Program:
    from optimum.onnxruntime import ORTModelForZeroShotImageClassification as Model

    model = Model.from_pretrained(folder, session_options=_options(threads))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, use_fast=False)
    padding = "longest" if model.config.model_type == "clip" else "max_length"

    def run(texts: Sequence[str], images: Sequence[Any]) -> list[Any]:
        tokens = tokenizer(texts, padding=padding, truncation=True, return_tensors="np")
        inputs = {name: x for name, x in tokens.items() if name in model.input_names}
        return list(model(**inputs, **processor(images, return_tensors="np")).values())

    return run


def open_fastembed(folder: Path, threads: int, tower: str) -> Program:
    import fastembed

    name = FASTEMBED_NAMES[json.loads((folder / "config.json").read_text())["model_type"], tower]
    kind = fastembed.TextEmbedding if tower == "text" else fastembed.ImageEmbedding
    model = kind(name, str(folder), threads, specific_model_path=str(folder / tower))
    return lambda texts, images: [np.stack([*model.embed(texts if tower == "text" else images)])]


def _options(threads: int) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    return options
