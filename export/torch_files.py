"""Where the tensors of a file from torch.save lie: in its zip format, or in the one before 1.6."""

import io
import math
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxruntime_ep_amx.export.torch_pickle import Storage, View, read_pickle
from onnxruntime_ep_amx.messages import AmxError

_ZIP_MAGIC = b"PK\x03\x04"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_MOST_PICKLE_BYTES = 2**22  # Enough for over 20,000 tensors.
_LOCAL_HEADER = struct.Struct("<26xHH")  # Of a zip's member. Its name and an extra field follow.
# zipfile raises a RuntimeError for what it does not implement.
_DAMAGE = (
    ValueError,
    OSError,
    EOFError,
    OverflowError,
    RuntimeError,
    struct.error,
    zipfile.BadZipFile,
)

Places = dict[Storage, int]  # The byte of the file at which each starts.


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    start: int  # Of its storage, in bytes.
    view: View

    def read(self, dtype: DTypeLike) -> NDArray[Any]:
        """Only the part of the storage that it spans, as many tensors may share one."""
        view, size = self.view, self.view.storage.item_size
        with _reading(self.file) as stream:
            if math.prod(view.shape) > view.span:
                raise ValueError("a tensor has more elements than are stored for it")
            stream.seek(self.start + view.offset * size)
            values = np.fromfile(stream, np.uint8, view.span * size)
            if len(values) < view.span * size:
                raise ValueError("it ends before its tensors do")
            strides = [stride * size for stride in view.strides]
            return np.asarray(np.ndarray(view.shape, dtype, values, 0, strides), order="C")


def list_tensors(file: Path) -> dict[str, StoredTensor]:
    with _reading(file) as stream:
        is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
        stream.seek(0)
        views, places = _read_zip(stream) if is_zip else _read_old(stream)
        if max((at + each.bytes for each, at in places.items()), default=0) > file.stat().st_size:
            raise ValueError("it ends before its tensors do")
    return {name: StoredTensor(file, places[view.storage], view) for name, view in views.items()}


@contextmanager
def _reading(file: Path) -> Iterator[BinaryIO]:
    try:
        with file.open("rb") as stream:
            yield stream
    except AmxError as error:
        raise AmxError(f"{file} is refused: {error}") from error
    except _DAMAGE as error:
        raise AmxError(
            f"{file} is cut short, damaged or not PyTorch's state dict: {error}"
        ) from error


def _read_zip(stream: BinaryIO) -> tuple[dict[str, View], Places]:
    archive = zipfile.ZipFile(stream)
    # All lie in one folder, which is named after the file as it was first saved.
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def find(name: str) -> zipfile.ZipInfo:
        if name not in members or members[name].compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its {name[:100]!r} is missing or compressed")
        return members[name]

    def read(name: str) -> bytes:
        with archive.open(find(name)) as member:
            return member.read(_MOST_PICKLE_BYTES)

    def place(storage: Storage) -> int:
        member = find(f"data/{storage.key}")
        if member.file_size != storage.bytes:
            raise ValueError("a storage has another size than its pickle says")
        stream.seek(member.header_offset)
        lengths: tuple[int, ...] = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        return stream.tell() + sum(lengths)

    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("its byte order is not little-endian")
    views = _views(read_pickle(io.BytesIO(read("data.pkl"))))
    return views, {view.storage: place(view.storage) for view in views.values()}


def _read_old(stream: BinaryIO) -> tuple[dict[str, View], Places]:
    """Five pickles, and then each storage after its number of elements."""
    pickles = io.BytesIO(stream.read(_MOST_PICKLE_BYTES))
    if read_pickle(pickles) != _OLD_MAGIC:
        raise ValueError("torch.save did not write it")
    _version, _system, state, keys = (read_pickle(pickles) for _ in range(4))
    views = _views(state)
    storages = {view.storage.key: view.storage for view in views.values()}
    if not isinstance(keys, list) or not all(type(key) is str and key in storages for key in keys):
        raise ValueError("it holds a storage that no tensor has")

    places, end = {}, pickles.tell()
    for storage in (storages[key] for key in keys):
        stream.seek(end)
        if struct.unpack("<q", stream.read(8)) != (storage.size,):
            raise ValueError("a storage has another size than its pickle says")
        places[storage] = stream.tell()
        end = places[storage] + storage.bytes
    if any(view.storage not in places for view in views.values()):
        raise ValueError("a tensor's storage is missing")
    return views, places


def _views(state: Any) -> dict[str, View]:
    if not isinstance(state, dict):
        raise ValueError("it holds no tensors by name")
    for name, value in state.items():
        if not isinstance(value, View):
            raise ValueError(f"its {name[:100]!r} is no tensor")
    return state
