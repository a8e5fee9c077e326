"""From an image as a user has it to the pixels that a model takes, through Pillow."""

import io
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.preprocessing import Preprocessing

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ImportError as error:
    raise AmxError("Images need Pillow: pip install 'onnxruntime-ep-amx[images]'") from error

MAX_PIXELS = 80_000_000
# Pillow knows many more, and some of those start other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class BadImage(AmxError):
    """The message follows the image's name."""


def read_pixels(source: object, steps: Preprocessing) -> NDArray[np.uint8]:
    """[height, width, 3], of the size that the model takes."""
    try:
        with ExitStack() as cleanup:
            image = _opened(source, cleanup)
            _check_size(image, steps)
            if image is source:
                image = ImageOps.exif_transpose(image)
            else:
                ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_fitted(_in_rgb(image), steps))
    except (BadImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(f"has too many pixels: the limit is {MAX_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise BadImage(f"is damaged, or none of {', '.join(_FORMATS)}") from error
    except Exception as error:  # Each of Pillow's decoders raises what it likes.
        cause = getattr(error, "strerror", None)
        raise BadImage(f"cannot be read: {cause}" if cause else f"is damaged: {error}") from error


def _opened(source: object, cleanup: ExitStack) -> Image.Image:
    """Of a file, only the header is read so far."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            raise BadImage(
                f"is an array of {source.dtype} {list(source.shape)}, not of uint8 "
                "[height, width] or [height, width, 3 or 4]"
            )
        return Image.fromarray(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return cleanup.enter_context(Image.open(io.BytesIO(source), formats=_FORMATS))
    if not isinstance(source, str | os.PathLike):
        raise BadImage(f"is a {type(source).__name__}: give a path, bytes or a Pillow image")
    path = Path(source).expanduser()
    if not path.exists():  # A table may have spaces after its commas.
        path = Path(os.fspath(source).strip()).expanduser()
    if not path.is_file():  # Opening a pipe could wait for ever.
        is_address = "://" in str(source)
        raise BadImage("is an address, and only files are read" if is_address else "is no file")
    return cleanup.enter_context(Image.open(path, formats=_FORMATS))


def _check_size(image: Image.Image, steps: Preprocessing) -> None:
    width, height = image.size
    if not width * height:
        raise BadImage("is empty")
    if width * height > MAX_PIXELS:
        raise BadImage(f"has {width:,} by {height:,} pixels, and the limit is {MAX_PIXELS:,}")
    if (enlarged := np.prod(steps.resized(height, width))) > MAX_PIXELS:
        raise BadImage(
            f"is so narrow that it would be resized to {enlarged:,} pixels, and the limit is "
            f"{MAX_PIXELS:,}"
        )


def _in_rgb(image: Image.Image) -> Image.Image:
    """As it looks on a white page. `convert` would show hidden colours, and clip deep greys."""
    if image.mode in ("I", "F"):
        raise BadImage("has 32-bit values, whose range is not known: save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        page = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(page, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _fitted(image: Image.Image, steps: Preprocessing) -> Image.Image:
    height, width = steps.resized(image.height, image.width)
    top, left = (height - steps.size[0]) // 2, (width - steps.size[1]) // 2
    middle = left, top, left + steps.size[1], top + steps.size[0]
    return image.resize((width, height), steps.resample).crop(middle)
