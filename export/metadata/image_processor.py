"""What a checkpoint's image processor does, by its file and by the defaults of its class."""

import re
from typing import Any, Literal

import numpy as np

from onnxruntime_ep_amx.export.metadata.source_model import Settings, SourceModel
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.preprocessing import Preprocessing

PREPROCESSOR_FILE = "preprocessor_config.json"
_PROCESSOR_FILE = "processor_config.json"  # Holds the same as one of its parts.
_LONGEST_SIDE = 4096
_BILINEAR, _BICUBIC = 2, 3
_VIT = {"size": 224, "resample": _BILINEAR, "image_mean": 0.5, "image_std": 0.5}
_CROPPING = {"do_center_crop": True, "crop_size": 224, "resample": _BICUBIC}
_CLIP = _CROPPING | {
    "size": 224,
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# By how the names of their classes start.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _VIT,
    "DeiT": _VIT | _CROPPING | {"size": 256},
    "Bit": _CLIP,
    "CLIP": _CLIP,
}


def find_processor(model: SourceModel) -> Settings:
    for each in model.sources:
        each.download(PREPROCESSOR_FILE, _PROCESSOR_FILE)
    source = model.holder(PREPROCESSOR_FILE, _PROCESSOR_FILE)
    nested = source and Settings.read(source.folder / _PROCESSOR_FILE).part("image_processor")
    if nested and nested.values:
        return nested
    if not (source and (source.folder / PREPROCESSOR_FILE).is_file()):
        raise AmxError(
            f"{model.name} has no {PREPROCESSOR_FILE}, which says how images are scaled for it: "
            "the image processor's save_pretrained writes one"
        )
    return Settings.read(source.folder / PREPROCESSOR_FILE)


def read_preprocessing(stored: Settings, usual_class: str) -> Preprocessing:
    """`usual_class` is the family's, for a file that names none."""
    name = stored.get("image_processor_type", str) or stored.get("feature_extractor_type", str)
    start = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", name or usual_class)
    if start not in _DEFAULTS:
        raise AmxError(
            f"The image processor {name} in {stored.where} is not supported. Those of these are: "
            f"{', '.join(_DEFAULTS)}"
        )
    given = {key: value for key, value in stored.values.items() if value is not None}
    settings = Settings(stored.where, _DEFAULTS[start] | given)
    for key in ("do_pad", "use_square_size"):
        settings.get(key, Literal[False])

    resize = size = list[int]()
    if settings.get("do_resize", bool, True):
        resize = _size(settings, "size", settings.get("default_to_square", bool, True))
    if settings.get("do_center_crop", bool):
        size = _size(settings, "crop_size", is_square=True)
    if len(size := size or resize) != 2:
        raise AmxError(f"{stored.where} must resize or crop all images to one height and width")

    scale, offset = np.ones(3), np.zeros(3)
    if settings.get("do_rescale", bool, True):
        scale *= settings.get("rescale_factor", float, 1 / 255)
    if settings.get("do_normalize", bool, True):
        mean, deviation = _by_channel(settings, "image_mean"), _by_channel(settings, "image_std")
        if not deviation.all():
            raise settings.refusal("image_std")
        scale, offset = scale / deviation, -mean / deviation
    return Preprocessing(
        resize=resize,
        resample=settings.get("resample", Literal[0, 1, 2, 3, 4, 5]),
        size=size,
        scale=scale.tolist(),
        offset=offset.tolist(),
    )


def _size(settings: Settings, key: str, is_square: bool) -> list[int]:
    value = settings.get(key, int | list[int] | dict[str, int | None], 0)
    if isinstance(value, dict):
        value = {name: side for name, side in value.items() if side is not None}
    match value:
        case int(side):
            sides = [side, side] if is_square else [side]
        case {"shortest_edge": side} if len(value) == 1:
            sides = [side]
        case [height, width] | {"height": height, "width": width} if len(value) == 2:
            sides = [height, width]
        case _:
            sides = []
    if not sides or not all(1 <= side <= _LONGEST_SIDE for side in sides):
        raise settings.refusal(key)
    return sides


def _by_channel(settings: Settings, key: str) -> Any:
    values = np.array(settings.get(key, float | list[float]), float)
    if values.shape not in ((), (1,), (3,)) or not np.isfinite(values).all():
        raise settings.refusal(key)
    return np.broadcast_to(values, 3)
