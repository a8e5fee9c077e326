"""What the exports of the tasks on images share: the preprocessing, in place of a tokenizer."""

import json
from dataclasses import asdict
from pathlib import Path

from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.image_processor import (
    PREPROCESSOR_FILE,
    find_processor,
    read_preprocessing,
)
from onnxruntime_ep_amx.export.metadata.sentence_transformers import SentenceTransformersConfig
from onnxruntime_ep_amx.export.task import TaskExport
from onnxruntime_ep_amx.export.vision import VisionTransformer
from onnxruntime_ep_amx.messages import AmxError

_FOR_TEXTS = ("labels", "template", "max_tokens", "truncation_side", "head_bias")


class ImageExport(TaskExport):
    def read(self, st: SentenceTransformersConfig | None) -> None:
        if (patches := self.model.patches) is None:
            raise AmxError(f"{self.model.name} takes texts, and this task is for images")
        for name in _FOR_TEXTS:
            if getattr(self.options, name) is not None:
                raise AmxError(f"{self.model.name} takes images, so {name} does not apply")
        self._processor = find_processor(self.model)
        self._preprocessing = read_preprocessing(self._processor, patches.processor)
        size = self._preprocessing.size
        rows, columns = patches.grid(patches.image_size)
        is_resizable = patches.interpolates and rows == columns and all(patches.grid(size))
        if size != patches.image_size and not is_resizable:
            raise AmxError(
                f"{self._processor.where} makes images of {_spelled(size)} pixels, and the model "
                f"takes {_spelled(patches.image_size)}"
            )
        tokens = patches.tokens(size)
        self.record(settings=asdict(self._preprocessing), max_tokens=tokens, token_limit=tokens)
        self.read_head()

    def transformer(self, builder: GraphBuilder, checkpoint: Checkpoint) -> Transformer:
        return VisionTransformer(builder, checkpoint, self._preprocessing.size)

    def write_tokenizer(self, folder: Path) -> None:
        """The processor stands in for one, for other hosts. The tasks follow the manifest."""
        (folder / PREPROCESSOR_FILE).write_text(json.dumps(self._processor.values, indent=2))

    def describe_input(self, *, template_is_optional: bool = False) -> str:
        resize, size = self._preprocessing.resize, self._preprocessing.size
        to = f"a shorter side of {resize[0]}" if len(resize) == 1 else _spelled(resize or size)
        steps = [f"resized to {to}"] * bool(resize)
        steps += [f"cropped to {_spelled(size)}"] * (size != resize)
        return f"an image, {' and '.join(steps)}"

    def describe_length(self) -> str:
        return f"{self.manifest.max_tokens:,} tokens"


def _spelled(size: list[int]) -> str:
    return f"{size[1]}x{size[0]}"
