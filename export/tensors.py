"""The tensors of safetensors files, read one at a time and only when needed."""

import glob
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, bfloat16)
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_json

Floats = NDArray[np.float32]


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Floats]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    def part(self, start: int, rows: int) -> "Tensor":
        if rows == self.rows:
            return self
        return Tensor((rows, *self.shape[1:]), lambda: self.read()[start : start + rows].copy())

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: np.transpose(self.read()))

    def lazy(self) -> ir.LazyTensor:
        """For an initializer, which is then read only when the model is fused or saved."""
        return ir.LazyTensor(
            lambda: ir.Tensor(self.read()), ir.DataType.FLOAT, ir.Shape(self.shape)
        )


def open_tensors(source: Source, stem: str) -> dict[str, Tensor]:
    """The tensors of `stem`.safetensors, or of the shards that its index names.

    `stem` is a path inside the source.
    """
    tensors = {}
    for file in _files(source, stem):
        with _opened(file) as opened:
            for name in opened.keys():  # noqa: SIM118 (not a dict)
                if name in tensors:
                    raise AmxError(f"{source.name} holds {name} in more than one shard")
                shape = tuple(opened.get_slice(name).get_shape())
                tensors[name] = Tensor(shape, partial(_read, file, name))
    return tensors


def _files(source: Source, stem: str) -> list[Path]:
    whole_name, index_name = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    source.download(glob.escape(whole_name), glob.escape(index_name))
    whole, index = source.folder / whole_name, source.folder / index_name
    if whole.exists():
        return [whole]
    if not index.exists():
        raise AmxError(
            f"{source.name} has no {whole_name}. Pickled weights (.bin, .pt) can run code and are "
            "never read: save the model as safetensors"
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise AmxError(f"{index} has no weight_map")
    shards = sorted({Path(str(shard)) for shard in weight_map.values()})
    for shard in shards:
        if shard.name != str(shard):
            raise AmxError(f"{index} names a shard outside its folder: {shard}")
    names = [Path(stem).parent / shard for shard in shards]
    source.download(*(glob.escape(str(name)) for name in names))
    return [source.folder / name for name in names]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    if not file.is_file():
        raise AmxError(f"{file} is missing")
    try:
        with safe_open(file, framework="numpy") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise AmxError(f"{file} is cut short, damaged or not safetensors: {error}") from error


def _read(file: Path, name: str) -> Floats:
    # Opened anew each time: pages of a file that stayed mapped would add up in our memory.
    with _opened(file) as opened:
        dtype = opened.get_slice(name).get_dtype()
        if dtype not in ("BF16", "F16", "F32"):
            raise AmxError(f"{name} in {file} is {dtype}, and only bf16, fp16 and fp32 are read")
        stored = opened.get_tensor(name)
    values: Floats = stored.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        raise AmxError(f"{name} in {file} is not finite: it holds NaN or infinity")
    return values
