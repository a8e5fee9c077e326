"""From the model that a user names to an exported folder, made in the cache if need be."""

from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.stored.cache import Entry, cached
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, StrPath, is_exported, read_manifest

# What an export reads. Other files in a checkpoint's folder may come and go.
_CHECKPOINT_SUFFIXES = {".json", ".jinja", ".model", ".safetensors", ".txt"}


def exported_folder(model: StrPath, task: str | None = None, revision: str | None = None) -> Path:
    """`model` itself, if it is exported. Without `task`, a checkpoint gets the one it declares.

    A checkpoint's folder is exported again when it changes. A hub name is not looked up again.
    """
    path = Path(model).expanduser()
    if is_exported(path) or ((path / MODEL_FILE).exists() and not any(path.glob("*.safetensors"))):
        return path  # Opening it says what is wrong, if it is not ours.
    name = str(path.absolute()) if path.exists() else str(model)

    def export(folder: Path) -> dict[str, Any]:
        from onnxruntime_ep_amx.export import export_model

        before = _state(name)
        log.info(f"Exporting {model} into the cache, once")
        manifest = read_manifest(export_model(model, folder, task=task, revision=revision))
        return {"task": manifest.task, "sources": {name: before} | _states([manifest.base])}

    def is_current(entry: Entry) -> bool:
        return bool(entry.facts["sources"] == _states(list(entry.facts["sources"])))

    return cached(name, ["export", name, task, revision], export, is_current).folder


def _states(names: list[str | None]) -> dict[str, Any]:
    return {name: _state(name) for name in names if name}


def _state(name: str) -> dict[str, list[int]]:
    """The size and the times of a checkpoint's files and its modules'. A hub name has none."""
    folder = Path(name)
    files = [*folder.glob("*"), *folder.glob("[0-9]*/*")] if folder.is_absolute() else []
    found = {
        file: file.stat() for file in files if file.suffix in _CHECKPOINT_SUFFIXES and file.exists()
    }
    return {str(file): [it.st_size, it.st_mtime_ns, it.st_ctime_ns] for file, it in found.items()}
