"""The model that a caller gave, known by its content.

Hashing and parsing a model take as long as opening it, so both results are kept in the cache.
"""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.changes import WatchedFile
from onnxruntime_ep_amx.stored.checksums import digest
from onnxruntime_ep_amx.stored.notes import remembered
from onnxruntime_ep_amx.stored.pad_id import pad_id_files, read_pad_id


class Outline(NamedTuple):
    initializers: list[str]
    external_files: list[str]
    is_fused: bool
    has_attention: bool
    has_cache: bool
    has_overridable_weights: bool
    lacks_padding: bool  # Where an earlier release's `optimize` has left zeros.


class Original:
    def __init__(self, model: str | bytes | os.PathLike[str]) -> None:
        self._model = given = model if isinstance(model, bytes) else _watched(Path(model))
        self.path = None if isinstance(given, bytes) else given.path
        self._digest = _sha256(given) if isinstance(given, bytes) else digest(given)
        self.outline = Outline(*remembered([self._digest, Outline._fields], self._read_outline))
        names = self.outline.external_files
        self._weights = [_watched(self.path.parent / name) for name in names] if self.path else []

    def digests(self) -> list[str]:
        return [self._digest, *map(digest, self._weights)]

    def pad_id(self) -> int | None:
        files = pad_id_files(self.path) if self.path else []
        try:
            key = ["pad id", [(file.name, digest(file)) for file in files]]
        except OSError:
            return None
        pad_id: int | None = remembered(key, lambda: [read_pad_id(files)])[0]
        return pad_id

    def has_changed(self) -> bool:
        files = [self._model, *self._weights]
        return any(file.has_changed() for file in files if isinstance(file, WatchedFile))

    def as_given(self) -> Path | bytes:
        """The model as it was when it was given, even if its file has been replaced or deleted."""
        if self.path and not self.has_changed():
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

        from onnxruntime_ep_amx.stored.onnx_files import cache_of, external_files

        from .outdated import lacks_padding

        model = ir.from_proto(onnx.load_model_from_string(self.graph_bytes()))
        graph = model.graph
        bodies = [graph, *(function.graph for function in model.functions.values())]
        nodes = [node for body in bodies for node in body.all_nodes()]
        return Outline(
            initializers=list(graph.initializers),
            external_files=external_files(model),
            is_fused=any(node.domain == _native.DOMAIN for node in nodes),
            has_attention=any(node.op_type.endswith(("Softmax", "Attention")) for node in nodes),
            has_cache=any(cache_of(graph)),
            # Before IR version 4, every initializer had to be listed as an input.
            has_overridable_weights=model.ir_version >= 4
            and any(value.is_initializer() for value in graph.inputs),
            lacks_padding=lacks_padding(model),
        )


def _watched(path: Path) -> WatchedFile:
    if not path.is_file():
        raise AmxError(f"{path} is not a file")
    return WatchedFile(path)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
