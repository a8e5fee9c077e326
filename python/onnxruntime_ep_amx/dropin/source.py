"""The model that a caller gave, known by its content.

Hashing and parsing a model take as long as opening it, so both results are kept in the cache.
"""

import hashlib
import json
import os
import time
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.cache import NOTES, cache_folder

# File systems count time in steps of up to two seconds, and a write within a step leaves no trace.
_SETTLED_NS = 2 * 10**9


class Outline(NamedTuple):
    initializers: list[str]
    external_files: list[str]
    is_fused: bool
    has_attention: bool
    has_overridable_weights: bool


class Source:
    def __init__(self, model: str | bytes | os.PathLike[str]) -> None:
        self._model = given = model if isinstance(model, bytes) else _File(Path(model).absolute())
        self.path = None if isinstance(given, bytes) else given.path
        self._digest = _sha256(given) if isinstance(given, bytes) else given.digest()
        self.outline = Outline(*_remembered([self._digest, Outline._fields], self._read_outline))
        names = self.outline.external_files
        self._weights = [_File(self.path.parent / name) for name in names] if self.path else []

    def digests(self) -> list[str]:
        return [self._digest, *(file.digest() for file in self._weights)]

    def is_unchanged(self) -> bool:
        files = [self._model, *self._weights]
        return all(file.is_unchanged() for file in files if isinstance(file, _File))

    def original(self) -> Path | bytes:
        """The model as it was when it was given, even if its file has been replaced or deleted."""
        if self.path and self.is_unchanged():
            return self.path
        if self._weights:
            raise RunError(f"{self.path} or its weights have changed since they were opened")
        return self.graph_bytes()

    def graph_bytes(self) -> bytes:
        if isinstance(self._model, bytes):
            return self._model
        data = self._model.read()
        if _sha256(data) != self._digest:
            raise RunError(f"{self._model.path} has changed since it was opened")
        return data

    def _read_outline(self) -> Outline:
        import onnx
        import onnx_ir as ir

        from onnxruntime_ep_amx.stored.onnx_files import external_files

        model = ir.from_proto(onnx.load_model_from_string(self.graph_bytes()))
        graph = model.graph
        bodies = [graph, *(function.graph for function in model.functions.values())]
        nodes = [node for body in bodies for node in body.all_nodes()]
        return Outline(
            initializers=list(graph.initializers),
            external_files=external_files(model),
            is_fused=any(node.domain == _native.DOMAIN for node in nodes),
            has_attention=any(node.op_type.endswith(("Softmax", "Attention")) for node in nodes),
            # Before IR version 4, every initializer had to be listed as an input.
            has_overridable_weights=model.ir_version >= 4
            and any(value.is_initializer() for value in graph.inputs),
        )


class _File:
    """A file that is held open, and so outlives its name."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise AmxError(f"{path} is not a file")
        self.path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())

    def read(self) -> bytes:
        # A forked process shares the file's position, so that is not used.
        return os.pread(self._file.fileno(), self._status.st_size, 0)

    def digest(self) -> str:
        def compute() -> str:
            self._file.seek(0)
            return hashlib.file_digest(self._file, "sha256").hexdigest()

        if time.time_ns() - self._status.st_ctime_ns < _SETTLED_NS:
            return compute()
        return str(_remembered([str(self.path), _identity(self._status)], compute))

    def is_unchanged(self) -> bool:
        return self.path.exists() and _identity(self.path.stat()) == _identity(self._status)


def _identity(status: os.stat_result) -> list[int]:
    """A program can put back a file's size and mtime after writing to it, but not its ctime."""
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _remembered(key: object, compute: Callable[[], object]) -> Any:
    """A note in the cache. Its checksum exposes one that is damaged, or still being written."""
    note = cache_folder() / NOTES / _sha256(json.dumps(key).encode())
    with suppress(OSError, ValueError):
        checksum, text = note.read_bytes().split(b" ", 1)
        if int(checksum) == zlib.crc32(text):
            return json.loads(text)
    value = compute()
    text = json.dumps(value).encode()
    with suppress(OSError):  # It only saves time.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(b"%d %s" % (zlib.crc32(text), text))
    return value
