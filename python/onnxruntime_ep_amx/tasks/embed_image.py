"""A vector for each image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from onnxruntime_ep_amx.running.model import Output
from onnxruntime_ep_amx.running.scores import Floats, unit_length
from onnxruntime_ep_amx.tasks.base.columns import ERROR_COLUMN, Column, Kind
from onnxruntime_ep_amx.tasks.base.imaging import Errors, Image, ImagePipeline, ImageTask
from onnxruntime_ep_amx.tasks.base.options import Flag, TaskOptions
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.text.encoding import Encoded


@dataclass(frozen=True, kw_only=True)
class EmbedImageOptions(TaskOptions):
    normalize: Annotated[bool, Flag("Scale each vector to unit length.")] = True


class EmbedImageTask(ImageTask[EmbedImageOptions, Floats]):
    NAME, OPTIONS = "embed_image", EmbedImageOptions
    OUTPUT = Output(("image_embedding",))

    def rounds(
        self, inputs: Sequence[Encoded], options: EmbedImageOptions, usage: Usage
    ) -> Rounds[Floats]:
        vectors = yield from self.outputs(inputs)
        return unit_length(vectors) if options.normalize else vectors

    def columns(self, options: EmbedImageOptions) -> list[Column]:
        embedding = Column("embedding", Kind.VECTOR, lambda done: done.results, width=self.width)
        return [embedding, ERROR_COLUMN]


class ImageEmbedder(ImagePipeline[EmbedImageTask]):
    """Turns images into vectors: paths, bytes, Pillow images or arrays."""

    TASK = EmbedImageTask

    def encode(
        self, images: "Image | Iterable[Image]", *, normalize: bool = True, errors: Errors = "raise"
    ) -> Floats:
        """
        Args:
            normalize: False gives the vectors at the length that the checkpoint gives them.
            errors: With "warn", an image that cannot be read gets a warning, and a row of NaN.
        """
        batches = self._computations(images, EmbedImageOptions(normalize=normalize), errors)
        none = np.empty((0, self._task.width), np.float32)
        return np.concatenate([none, *(done.results for done in batches)])
