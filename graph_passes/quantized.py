"""Matrices that were stored as integers: float32 to the passes, but they keep their codes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Each row is cut into groups, the last of which may pass its end: (code - zero) * scale."""

    shape: tuple[int, ...]
    codes: Callable[[], Array]  # [rows, groups, size], of at most 8 bits less their zeros.
    zeros: Array  # [rows or 1, groups, 1], as `scales` is.
    scales: Array

    @property
    def is_by_row(self) -> bool:
        """Whether each row is integers times one number."""
        return self.scales.shape[1] == 1 and np.array_equal(self.zeros, np.rint(self.zeros))

    def row_scales(self) -> Array:
        return np.broadcast_to(self.scales.ravel(), self.shape[:1])

    def centred(self) -> Array:
        return self._as_matrix(np.subtract(self.codes(), self.zeros, dtype=np.float32))

    def dequantized(self) -> Array:
        values = np.subtract(self.codes(), self.zeros, dtype=np.float32)
        values *= self.scales
        return self._as_matrix(values)

    def scaled(self, factors: Array) -> Self:
        """By one factor, or by one for each row."""
        return dataclasses.replace(self, scales=self.scales * factors.reshape(-1, 1, 1))

    def transposed(self) -> Self | None:
        """None unless one scale serves the whole matrix."""
        if self.scales.size > 1 or self.zeros.size > 1:
            return None
        return dataclasses.replace(
            self, shape=self.shape[::-1], codes=lambda: self._as_matrix(self.codes()).T[:, None]
        )

    def _as_matrix(self, groups: Array) -> Array:
        return groups.reshape(len(groups), -1)[:, : self.shape[1]]


class QuantizedTensor(ir.LazyTensor):
    def __init__(self, matrix: Quantized) -> None:
        shape = ir.Shape(matrix.shape)
        super().__init__(lambda: ir.Tensor(matrix.dequantized()), ir.DataType.FLOAT, shape)
        self.matrix = matrix


def stacked(parts: Sequence[tuple[Quantized, Array | slice]]) -> Quantized:
    """Chosen rows of matrices that are quantized by row, one after the other."""
    scales = np.concatenate([part.row_scales()[rows] for part, rows in parts])
    return Quantized(
        (len(scales), parts[0][0].shape[1]),
        lambda: np.concatenate([part.centred()[rows] for part, rows in parts])[:, None],
        np.zeros((1, 1, 1), np.float32),
        scales[:, None, None],
    )
