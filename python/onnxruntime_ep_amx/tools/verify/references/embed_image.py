"""An image's unit vector, from transformers' last hidden state."""

from typing import Any

import torch

from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.tools.verify import loading
from onnxruntime_ep_amx.tools.verify.images import ImageLibrary
from onnxruntime_ep_amx.tools.verify.libraries import Library, Overrides
from onnxruntime_ep_amx.tools.verify.loading import Files
from onnxruntime_ep_amx.tools.verify.reference import Result
from onnxruntime_ep_amx.tools.verify.references import embed


class Comparison(embed.Comparison):
    def open_library(self, files: Files, overrides: Overrides) -> Library:
        return Embedder(files, loading.load_image_trunk(files))

    def run_exported(self, encoded: list[Encoded]) -> list[Result]:
        return [result._replace(ids=[]) for result in super().run_exported(encoded)]


class Embedder(ImageLibrary):
    def read(self, outputs: Any) -> Any:
        return torch.nn.functional.normalize(outputs.last_hidden_state[:, 0])[0]
