"""A label for each image."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np

from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import SCORE_FUNCTIONS
from onnxruntime_ep_amx.stored.manifest import label_names
from onnxruntime_ep_amx.tasks.base.columns import ERROR_COLUMN, Column
from onnxruntime_ep_amx.tasks.base.imaging import Errors, Image, ImagePipeline, ImageTask
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.predictions import (
    Prediction,
    ScoreOptions,
    Scores,
    predictions,
    score_columns,
    warn_of_unwritten_labels,
)
from onnxruntime_ep_amx.tasks.base.rounds import Rounds, Usage
from onnxruntime_ep_amx.text.encoding import Encoded


@dataclass(frozen=True, kw_only=True)
class ClassifyImageOptions(ScoreOptions, TaskOptions):
    pass


class ClassifyImageTask(ImageTask[ClassifyImageOptions, Scores]):
    NAME, OPTIONS = "classify_image", ClassifyImageOptions

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self.labels = label_names(model.config)

    def rounds(
        self, inputs: Sequence[Encoded], options: ClassifyImageOptions, usage: Usage
    ) -> Rounds[Scores]:
        logits = yield from self.outputs(inputs)
        with np.errstate(invalid="ignore"):  # The rows that failed.
            return Scores(logits, SCORE_FUNCTIONS[self.manifest.score_function](logits))

    def columns(self, options: ClassifyImageOptions) -> list[Column]:
        return [*score_columns(self.labels, options), ERROR_COLUMN]

    def check_job(self, options: ClassifyImageOptions, texts: int) -> None:
        super().check_job(options, texts)
        warn_of_unwritten_labels(self.labels, self.manifest.score_function, options)


class ImageClassifier(ImagePipeline[ClassifyImageTask]):
    """Labels images: paths, bytes, Pillow images or arrays."""

    TASK = ClassifyImageTask

    @overload
    def predict(
        self, images: "Image | Iterable[Image]", *, errors: Literal["raise"] = "raise"
    ) -> list[Prediction]: ...

    @overload
    def predict(
        self, images: "Image | Iterable[Image]", *, errors: Errors
    ) -> list[Prediction | None]: ...

    def predict(self, images: "Image | Iterable[Image]", *, errors: Errors = "raise") -> list[Any]:
        """With `errors="warn"`, an image that cannot be read gets a warning, and None."""
        return [
            None if row.error else prediction
            for done in self._computations(images, ClassifyImageOptions(), errors)
            for row, prediction in zip(done.inputs, predictions(self.labels, done), strict=True)
        ]
