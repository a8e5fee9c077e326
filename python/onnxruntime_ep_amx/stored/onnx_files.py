"""ONNX models on disk, with their weights in external data."""

import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, READOUT_FILE, WEIGHTS_FILE, StrPath

PAGE_BYTES = 4096
# Shape inference reads shapes and axes only from inside the model file.
INLINE_BELOW_BYTES = 1024


class _CheckedWrite(ir.LazyTensor):
    """Avoids numpy's `tofile`, which loses the end of an array without a word on a full disk."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        shape = ir.Shape(tensor.shape.numpy())
        super().__init__(lambda: tensor, tensor.dtype, shape, name=tensor.name)

    def tofile(self, file: BinaryIO) -> None:
        file.write(self.tobytes())


def save_model(model: ir.Model, folder: Path) -> Path:
    """Write `model.onnx` and its page-aligned weights, computing one lazy tensor at a time."""
    needed = sum(tensor.nbytes for tensor in _tensors(model) if tensor is not None)
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise RunError(
            f"No space left on the disk: the model needs {needed / 1e6:,.1f} MB, "
            f"and {free / 1e6:,.1f} MB are free"
        )
    for value in model.graph.initializers.values():
        if (tensor := value.const_value) is None or isinstance(tensor, ir.ExternalTensor):
            continue
        if tensor.nbytes < INLINE_BELOW_BYTES:  # Now, as the serializer would bury its errors.
            value.const_value = ir.Tensor(tensor.numpy(), tensor.dtype, name=value.name)
        else:
            value.const_value = _CheckedWrite(tensor)
    ir.save(
        model,
        folder / MODEL_FILE,
        external_data=WEIGHTS_FILE,
        size_threshold_bytes=INLINE_BELOW_BYTES,
        alignment=PAGE_BYTES,
        align_threshold=0,
    )
    return folder / MODEL_FILE


def keep_interface(folder: Path, names: Collection[str | None]) -> None:
    """Leave `model.onnx` just these inputs and outputs, as callers unpack its results by position.

    If it had others, the whole graph stays beside it, on the same weights.
    """
    model = ir.load(folder / MODEL_FILE)
    graph = model.graph
    if all(value.name in names for value in graph.outputs):
        return
    (folder / MODEL_FILE).rename(folder / READOUT_FILE)
    for values in (graph.outputs, graph.inputs):
        for value in [value for value in values if value.name not in names]:
            values.remove(value)
        RemoveUnusedNodesPass()(model)
    ir.save(model, folder / MODEL_FILE)


def interface(model: ir.Model) -> set[str | None]:
    return {value.name for value in (*model.graph.inputs, *model.graph.outputs)}


def cache_of(graph: ir.Graph) -> tuple[list[ir.Value], list[ir.Value]]:
    """The inputs and the outputs of a key-value cache, which callers too know by their names."""
    past, present = (
        [x for x in values if str(x.name).startswith(prefix) and len(x.shape or ()) == 4]
        for values, prefix in ((graph.inputs, "past"), (graph.outputs, "present"))
    )
    return past, present


def find_model(source: StrPath) -> Path:
    """`source` if it is a file, else the graph in that folder or in its onnx/."""
    source = Path(source)
    if not source.is_dir():
        return source.absolute()
    for folder in (source, source / "onnx"):
        found = sorted(path for path in folder.glob("*") if path.suffix.lower() == ".onnx")
        if folder / MODEL_FILE in found:
            return (folder / MODEL_FILE).absolute()
        if len(found) == 1:
            return found[0].absolute()
        if found:
            raise AmxError(f"{folder} holds {', '.join(p.name for p in found)}: name one of them")
    raise AmxError(f"{source} holds no .onnx file. For a checkpoint, use `ort-amx export`")


def load_model(path: StrPath) -> ir.Model:
    """Read a model and leave its weights on disk, where they must be whole and in its folder."""
    path = Path(path).absolute()
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise AmxError(f"Cannot read {path}: {error.strerror}") from error
    except (DecodeError, ir.serde.SerdeError) as error:
        raise AmxError(f"{path} is not an ONNX model") from error
    if not model.graph.outputs:
        raise AmxError(f"{path} is not an ONNX model")
    for tensor in _tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            _check_external(tensor, path)
            # onnx-ir refuses a link that leaves `base_dir`, as those of the hub cache do.
            file = Path(tensor.path).resolve()
            tensor.base_dir, tensor._location = file.parent, file.name
    return model


def external_files(model: ir.Model) -> list[str]:
    """The files that hold a model's weights, as it names them."""
    return sorted({str(t.location) for t in _tensors(model) if isinstance(t, ir.ExternalTensor)})


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol | None]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values())
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for attribute in node.attributes.values():
                if attribute.is_ref():
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    yield attribute.as_tensor()
                elif attribute.type == ir.AttributeType.TENSORS:
                    yield from attribute.as_tensors()


def _check_external(tensor: ir.ExternalTensor, model_path: Path) -> None:
    location = Path(tensor.location)
    file = (model_path.parent / location).resolve()
    # As in ONNX Runtime, a model that is a link may have its weights beside the link's target.
    homes = (model_path.parent.resolve(), model_path.resolve().parent)
    if location.is_absolute() or ".." in location.parts or not any(map(file.is_relative_to, homes)):
        raise AmxError(f"{model_path} names weights outside its folder: {location}")
    if not file.is_file():
        raise AmxError(f"The weights of {model_path} are missing: {location}")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise AmxError(f"The weights of {model_path} are cut short: {location}")
