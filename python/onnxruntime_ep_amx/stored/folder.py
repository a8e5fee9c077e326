"""An exported folder: its files, its manifest, and replacing it whole or not at all."""

import ctypes
import dataclasses
import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.locking import locked
from onnxruntime_ep_amx.stored.manifest import Manifest, parse_manifest

MANIFEST_KEY = "onnxruntime_ep_amx"

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx_data"  # The name under which Optimum looks for it.
# The graph with further outputs that the task classes read. Optimum would load any other *.onnx.
READOUT_FILE = "model.onnx_readout"
TOKEN_WEIGHTS_FILE = "token_weights.npy"  # Of a sparse embedder that needs no model for queries.
CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
OWN_FILES = (
    MODEL_FILE,
    WEIGHTS_FILE,
    READOUT_FILE,
    TOKEN_WEIGHTS_FILE,
    CONFIG_FILE,
    *TOKENIZER_FILES,
)

StrPath = str | os.PathLike[str]


def has_checkpoint_weights(files: Iterable[Path]) -> bool:
    patterns = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
    return any(file.match(pattern) for file in files for pattern in patterns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise AmxError(f"Cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise AmxError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise AmxError(f"{path} does not hold a JSON object")
    return content


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def whole_graph(folder: StrPath) -> Path:
    """The graph of an exported folder that has all its outputs."""
    readout = Path(folder, READOUT_FILE)
    return readout if readout.exists() else Path(folder, MODEL_FILE)


def read_config(folder: StrPath) -> dict[str, Any]:
    return read_json(Path(folder, CONFIG_FILE))


def read_manifest(folder: StrPath) -> Manifest:
    config = read_config(folder)
    if not isinstance(stored := config.get(MANIFEST_KEY), dict):
        raise AmxError(
            f"{folder} is not an exported model: run `ort-amx export` on a checkpoint, or "
            "`ort-amx optimize` on an ONNX graph"
        )
    return parse_manifest(stored, config, str(folder))


def write_config(folder: Path, config: Mapping[str, Any], manifest: Manifest) -> None:
    _write_json(folder / CONFIG_FILE, {**config, MANIFEST_KEY: dataclasses.asdict(manifest)})


def copy_tokenizer(source: Path, folder: Path) -> None:
    for name in TOKENIZER_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
    # Optimum runs on transformers 4, which fails on two things that version 5 saves.
    if (file := folder / "tokenizer_config.json").exists():
        config = read_json(file)
        if config.get("tokenizer_class") == "TokenizersBackend":
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(config.get("extra_special_tokens"), list):
            config["additional_special_tokens"] = config.pop("extra_special_tokens")
        _write_json(file, config)


@contextmanager
def replacing(output_dir: StrPath, sources: Iterable[StrPath] = ()) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `output_dir` if the block succeeds.

    No old file is written to, so a process that has the old weights mapped keeps running.
    """
    target = Path(output_dir).resolve()
    try:
        _check_replaceable(target, sources)
        with _workspace(target) as workspace:
            staged = workspace / "new"
            staged.mkdir()
            yield staged
            for path in (*staged.iterdir(), staged):
                _sync(path)
            if target.exists():
                _check_replaceable(target, sources)  # Writing may have taken minutes.
                _link_users_files(target, staged)
                _swap(staged, target, aside=workspace / "old")
            else:
                staged.rename(target)
    except OSError as error:
        raise RunError(f"Cannot write {output_dir}: {error}") from error


def _check_replaceable(target: Path, sources: Iterable[StrPath]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise AmxError(f"{target} is a file, and the output must be a folder")
    for source in sources:
        if Path(source).resolve().is_relative_to(target):
            raise AmxError(f"{target} holds the source, {source}: choose another output folder")
    if any(target.iterdir()) and not is_exported(target):
        raise AmxError(f"{target} is neither empty nor an exported model: choose another folder")
    if target.is_mount() or target == Path.cwd():
        what = "a mount point" if target.is_mount() else "the current directory"
        raise AmxError(f"{target} is {what} and cannot be replaced: name a folder inside it")


def is_exported(folder: StrPath) -> bool:
    try:
        return MANIFEST_KEY in read_config(folder)
    except AmxError:
        return False


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """A locked folder beside the target. Its name is fixed, so a killed run's is cleared."""
    workspace = target.with_name(f".{target.name}.ort-amx-partial")
    workspace.mkdir(parents=True, exist_ok=True)
    try:
        with locked(workspace / "lock", busy=f"Another process is writing {target}"):
            try:
                _clear(workspace, target)
                yield workspace
            finally:
                _clear(workspace, target)
    finally:
        with suppress(OSError):  # Another process holds it.
            workspace.rmdir()


def _clear(workspace: Path, target: Path) -> None:
    if (workspace / "old").exists() and not target.exists():  # Stopped between two renames.
        (workspace / "old").rename(target)
    for leftover in filter(Path.is_dir, workspace.iterdir()):
        shutil.rmtree(leftover)


def _link_users_files(old: Path, new: Path) -> None:
    """Keep whatever else was put into the old folder, such as results or a .git."""
    replaced = {*OWN_FILES, *(path.name for path in new.iterdir())}
    shutil.copytree(
        old,
        new,
        symlinks=True,
        ignore=lambda parent, _: replaced if Path(parent) == old else (),
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # Not every file system links, and none does across a mount.
        shutil.copy2(source, destination)


def _swap(staged: Path, target: Path, aside: Path) -> None:
    at_cwd, rename_exchange = -100, 2
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(at_cwd, bytes(staged), at_cwd, bytes(target), rename_exchange) == 0:
        return
    code = ctypes.get_errno()
    if code == errno.EXDEV:
        _swap_files(staged, target)
        return
    if code not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code))
    # This file system (NFS, for one) cannot exchange two names in one step.
    target.rename(aside)
    staged.rename(target)


def _swap_files(staged: Path, target: Path) -> None:
    """For a folder in a lower layer of a container's image, which cannot be renamed.

    Its files can. Meanwhile its config holds no manifest, so a mix of two models never opens.
    """
    _write_json(unfinished := staged / ".unfinished", {MANIFEST_KEY: None})
    unfinished.replace(target / CONFIG_FILE)
    for name in sorted(OWN_FILES, key=lambda name: name == CONFIG_FILE):
        if (staged / name).exists():
            (staged / name).replace(target / name)
        else:
            (target / name).unlink(missing_ok=True)
