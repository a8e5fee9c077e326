"""The tensors of a checkpoint's files, read one at a time and only when needed."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray
from safetensors import SafetensorError, safe_open

from onnxruntime_ep_amx.export import torch_files
from onnxruntime_ep_amx.export.sources import Source
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_json

Floats = NDArray[np.float32]
Types = Mapping[str, DTypeLike]  # Those that may be read, by their names in safetensors.

FLOATS: Types = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
NUMBERS: Types = {**FLOATS, "F64": np.float64, "I8": np.int8, "I32": np.int32, "I64": np.int64}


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

    def split(self, names: Sequence[str]) -> dict[str, "Tensor"]:
        """An equal part of its rows for each name."""
        rows, rest = divmod(self.rows, len(names))
        if rest:
            raise AmxError(f"{self.rows} rows do not divide among {' and '.join(names)}")
        return {name: self.part(index * rows, rows) for index, name in enumerate(names)}

    def picked(self, rows: NDArray[np.intp]) -> "Tensor":
        return Tensor((len(rows), *self.shape[1:]), lambda: self.read()[rows])

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], lambda: np.transpose(self.read()))

    def lazy(self) -> ir.LazyTensor:
        """For an initializer, which is then read only when the model is fused or saved."""
        return ir.LazyTensor(
            lambda: ir.Tensor(self.read()), ir.DataType.FLOAT, ir.Shape(self.shape)
        )


def open_tensors(source: Source, stem: str, types: Types = FLOATS) -> dict[str, Tensor]:
    """The tensors of `stem`.safetensors, or else of PyTorch's file for it, whole or in shards.

    `stem` is a path inside the source.
    """
    safe = Path(f"{stem}.safetensors")
    pickled = safe.with_name("pytorch_model.bin") if safe.stem == "model" else Path(f"{stem}.bin")
    for whole, list_file in ((safe, _list_safetensors), (pickled, _list_pickled)):
        if (files := _files(source, whole)) is None:
            continue
        tensors = {}
        for file in files:
            if not file.is_file():
                raise AmxError(f"{file} is missing")
            for name, tensor in list_file(file, types).items():
                if name in tensors:
                    raise AmxError(f"{source.name} holds {name} in more than one shard")
                tensors[name] = tensor
        return tensors
    raise AmxError(f"{source.name} has no {safe} and no {pickled}")


def _files(source: Source, whole: Path) -> list[Path] | None:
    """That file, or else the shards that its index names."""
    index_name = f"{whole}.index.json"
    source.download(glob.escape(str(whole)), glob.escape(index_name))
    if (source.folder / whole).exists():
        return [source.folder / whole]
    if not (index := source.folder / index_name).exists():
        return None
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise AmxError(f"{index} has no weight_map")
    shards = sorted({Path(str(shard)) for shard in weight_map.values()})
    for shard in shards:
        if shard.name != str(shard):
            raise AmxError(f"{index} names a shard outside its folder: {shard}")
    names = [whole.parent / shard for shard in shards]
    source.download(*(glob.escape(str(name)) for name in names))
    return [source.folder / name for name in names]


def _list_safetensors(file: Path, types: Types) -> dict[str, Tensor]:
    def read(name: str, _: DTypeLike) -> Any:
        # Opened anew each time: pages of a file that stayed mapped would add up in our memory.
        with _opened(file) as opened:
            return opened.get_tensor(name)

    with _opened(file) as opened:
        slices = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118
        return {
            name: _floats(
                f"{name} in {file}", it.get_shape(), it.get_dtype(), partial(read, name), types
            )
            for name, it in slices.items()
        }


def _list_pickled(file: Path, types: Types) -> dict[str, Tensor]:
    return {
        name: _floats(f"{name} in {file}", it.view.shape, it.view.storage.dtype, it.read, types)
        for name, it in torch_files.list_tensors(file).items()
    }


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as opened:
            yield opened
    except (SafetensorError, OSError) as error:
        raise AmxError(f"{file} is cut short, damaged or not safetensors: {error}") from error


def _floats(
    where: str,
    shape: Sequence[int],
    dtype: str,
    read_as: Callable[[DTypeLike], NDArray[Any]],
    types: Types,
) -> Tensor:
    def read() -> Floats:
        if dtype not in types:
            raise AmxError(f"{where} is {dtype}, and only bf16, fp16 and fp32 are read")
        values: Floats = read_as(types[dtype]).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise AmxError(f"{where} is not finite: it holds NaN or infinity")
        return values

    return Tensor(tuple(shape), read)
