"""What the references of the tasks on images share: transformers' own processor, on Pillow."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from onnxruntime_ep_amx.tools.verify.formatting import Formatted
from onnxruntime_ep_amx.tools.verify.libraries import Library
from onnxruntime_ep_amx.tools.verify.loading import Files


class ImageLibrary(Library):
    name = "transformers"
    tokenizer = None

    def __init__(self, files: Files, network: Any) -> None:
        home = files.nearest("preprocessor_config.json", "processor_config.json")
        load: Any = AutoImageProcessor.from_pretrained
        config = network.config  # For a file that names no class.
        self._processor = load(home, config=config, backend="pil", trust_remote_code=False)
        self.network = network

    @abstractmethod
    def read(self, outputs: Any) -> Any:
        """The scores, from the network's outputs for one image."""

    def scores(self, formatted: Formatted, prompting: Mapping[str, str]) -> Any:
        with PIL.Image.open(Path(formatted.texts[0]).expanduser()) as image:
            upright = PIL.ImageOps.exif_transpose(image)
        inputs = self._processor(upright, do_convert_rgb=True, return_tensors="pt")
        return self.read(self.network(**inputs))
