"""An image classifier's scores, from transformers."""

from typing import Any

import transformers

from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.images import ImageLibrary
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.references import classify


class Comparison(classify.Comparison):
    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return Classifier(files, len(self.task.labels), overrides)

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        return [result._replace(ids=[]) for result in super().run_exported(encoded)]


class Classifier(ImageLibrary):
    def __init__(self, files: Files, labels: int, overrides: Overrides) -> None:
        kind = transformers.AutoModelForImageClassification
        super().__init__(files, loading.load_with_head(kind, files, labels))
        self._problem_type = overrides.get("problem_type", self.network.config.problem_type)

    def read(self, outputs: Any) -> Any:
        return classify.apply_problem_type(outputs.logits[0], self._problem_type)
