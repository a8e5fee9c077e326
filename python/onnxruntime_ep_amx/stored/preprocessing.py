"""How an image becomes a model's pixels. An image model's manifest holds it, as its `settings`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The steps, in their order. A size is a height and a width."""

    resize: list[int]  # A size; or the shorter side, which the longer one follows; or nothing.
    resample: int  # Pillow's number for the filter.
    size: list[int]  # What the model takes: the middle of the image, with black around it.
    # For red, green and blue, a pixel from 0 to 255 becomes pixel * scale + offset.
    scale: list[float]
    offset: list[float]

    def resized(self, height: int, width: int) -> list[int]:
        if len(self.resize) == 1:
            return [self.resize[0] * side // min(height, width) for side in (height, width)]
        return self.resize or [height, width]
