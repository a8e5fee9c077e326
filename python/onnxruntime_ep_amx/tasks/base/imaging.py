"""Tasks whose input is an image. Its row has a token for each patch, and carries the pixels."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count, islice
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.batching import TOKEN_BUDGET
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.resources import default_threads
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.stored.preprocessing import Preprocessing
from onnxruntime_ep_amx.stored.validation import parse
from onnxruntime_ep_amx.tasks.base.options import Settings, TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline
from onnxruntime_ep_amx.tasks.base.rounds import Computation, ResultsT, Rounds, one_ahead
from onnxruntime_ep_amx.tasks.base.task import OptionsT, Task
from onnxruntime_ep_amx.terminal import printable
from onnxruntime_ep_amx.text.encoding import Encoded, LastQuery

if TYPE_CHECKING:
    import PIL.Image

Image: TypeAlias = "str | os.PathLike[str] | bytes | PIL.Image.Image | NDArray[np.uint8]"
Errors = Literal["raise", "warn"]

_MOST_DECODERS = 8  # Each holds a whole image.
_NAME_SHOWN = 300


class ImageModel(Model):
    @cached_property
    def preprocessing(self) -> Preprocessing:
        return parse(Preprocessing, self.manifest.settings, f"The manifest of {self.folder}")

    def feed(self, rows: Sequence[Encoded]) -> dict[str, NDArray[Any]]:
        steps = self.preprocessing
        pixels = np.empty((len(rows), 3, *steps.size), np.float32)
        for image, row in zip(pixels, rows, strict=True):
            assert row.pixels is not None
            image[:] = row.pixels.transpose(2, 0, 1)
        pixels *= np.array(steps.scale, np.float32)[:, None, None]
        pixels += np.array(steps.offset, np.float32)[:, None, None]
        return {"pixel_values": pixels}


class ImageTask(Task[OptionsT, ResultsT]):
    MODEL, COLUMN = ImageModel, "image"
    # With .heic, which is not read, so that such a photograph gets a row that says so.
    SUFFIXES = (
        *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
        *(".ppm", ".pgm", ".heic"),
    )
    model: ImageModel

    def __init__(self, model: Model, settings: Settings) -> None:
        if settings.max_tokens is not None:
            raise AmxError("An image is never cut, so max_tokens does not apply")
        super().__init__(model, settings)
        self.least_tokens = self.max_tokens
        self._decoders = min(settings.threads or default_threads(), _MOST_DECODERS)
        self.encode([], TaskOptions())  # Says now if Pillow is missing.

    def encode(
        self, inputs: Iterable[Sequence[Any]], options: TaskOptions, query: LastQuery | None = None
    ) -> list[Encoded]:
        """Pillow lets other threads run while it decodes and resizes."""
        from onnxruntime_ep_amx.images.decoding import BadImage, read_pixels

        steps, ids = self.model.preprocessing, [0] * self.max_tokens

        def encoded(image: object) -> Encoded:
            try:
                return Encoded(ids, pixels=read_pixels(image, steps))
            except BadImage as error:
                return Encoded([], error=f"{_name(image)} {error}")

        images = [image for (image,) in inputs]
        distinct = {id(image): image for image in images}  # No two threads may load one.
        with ThreadPoolExecutor(self._decoders) as pool:
            rows = dict(zip(distinct, pool.map(encoded, distinct.values()), strict=True))
        return [rows[id(image)] for image in images]

    def outputs(self, inputs: Sequence[Encoded]) -> Rounds[Floats]:
        """NaN for an image that could not be read."""
        outputs = np.full((len(inputs), self.width), np.nan, np.float32)
        good = [index for index, row in enumerate(inputs) if not row.error]
        outputs[good] = yield [inputs[index] for index in good]
        return outputs

    def check_job(self, options: OptionsT, texts: int) -> None:
        if texts != 1:
            raise AmxError("A row has one image: give --column once")


ImageTaskT = TypeVar("ImageTaskT", bound=ImageTask[Any, Any])


class ImagePipeline(Pipeline[ImageTaskT]):
    @staticmethod
    def _listed(items: Any) -> Iterable[Any]:
        """A lone image is one image. A generator is read only as its images are needed."""
        if isinstance(items, Mapping) or hasattr(items, "columns"):  # Both iterate over names.
            raise AmxError(f'Give the images, as in table["image"], not a {type(items).__name__}')
        is_pixels = isinstance(items, np.ndarray) and items.ndim in (2, 3)
        is_file = isinstance(items, str | bytes | bytearray | memoryview)
        return [items] if is_pixels or is_file or not isinstance(items, Iterable) else items

    def _computations(
        self, images: "Image | Iterable[Image]", options: TaskOptions, errors: Errors
    ) -> Iterator[Computation[Any]]:
        """One for each batch, whose images are decoded while the batch before it runs."""
        if errors not in ("raise", "warn"):
            raise AmxError(f"errors must be 'raise' or 'warn', not {errors!r}")
        task, inputs, numbers = self._task, zip(self._listed(images)), count()
        size = max(TOKEN_BUDGET // task.max_tokens, 1)
        batches = iter(lambda: list(islice(inputs, size)), [])
        for _, rows in one_ahead(lambda batch: task.encode(batch, options), batches):
            for row, number in zip(rows, numbers, strict=False):
                if row.error:
                    message = printable(f"At index {number}, {row.error}")
                    if errors == "raise":
                        raise AmxError(f"{message}. With errors='warn', the others get results")
                    log.warning(message)
            yield task.compute(rows, options)


def _name(image: object) -> str:
    name = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", None)
    return str(name)[:_NAME_SHOWN] if name else "the image"
