"""Where a checkpoint's files are: in a folder, or on the hub."""

import glob
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.changes import Fingerprint, fingerprint
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, TOKENIZER_FILES, StrPath

MODULE_CONFIGS = "[0-9]_*/config.json"  # Where sentence-transformers puts them.
ROUTER_FILE = "router_config.json"
GENERATION_FILE = "generation_config.json"
# Enough to refuse a model before its weights are downloaded.
_DESCRIPTIONS = [
    *(CONFIG_FILE, GENERATION_FILE, "adapter_config.json", "value_head.safetensors"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *(MODULE_CONFIGS, ROUTER_FILE, *TOKENIZER_FILES, "vocab.txt"),
]


@dataclass(frozen=True)
class Source:
    name: str  # The hub name, or the folder's absolute path.
    folder: Path
    commit: str | None = None  # On the hub.
    # A glob pattern for every file that an export has read here or looked for, and what it found.
    wanted: dict[str, dict[Path, Fingerprint | None]] = field(default_factory=dict, compare=False)
    outer: "Source | None" = None  # Of which this is a subfolder.

    def __post_init__(self) -> None:
        (self.download if self.outer else self._watch)(*_DESCRIPTIONS)

    def inside(self, path: str) -> "Source":
        if not Path(path).parts:
            return self
        return Source(f"{self.name}/{path}", self.folder / path, outer=self)

    def download(self, *patterns: str) -> None:
        """Comes before any file is read that `locate` does not bring."""
        if self.outer:
            path = glob.escape(str(self.folder.relative_to(self.outer.folder)))
            self.outer.download(*(f"{path}/{pattern}" for pattern in patterns))
        elif self.commit is not None:
            _snapshot(self.name, self.commit, list(patterns))
        self._watch(*patterns)

    def changed_files(self) -> list[Path]:
        """Those that were written, added or deleted since they were first wanted."""
        pairs = (self._find(each).items() ^ found.items() for each, found in self.wanted.items())
        return sorted({file for different in pairs for file, _ in different})

    def _watch(self, *patterns: str) -> None:
        for pattern in patterns:
            self.wanted.setdefault(pattern, self._find(pattern))

    def _find(self, pattern: str) -> dict[Path, Fingerprint | None]:
        return {file: fingerprint(file) for file in self.folder.glob(pattern)}

    def files(self) -> list[Path]:
        """Downloaded or not. Empty if the hub does not answer."""
        if self.commit is None:
            return [*self.folder.glob("*"), *self.folder.glob("onnx/*")]
        with suppress(Exception):  # As below.
            return list(map(Path, huggingface_hub.list_repo_files(self.name, revision=self.commit)))
        return []


def locate(model: StrPath, revision: str | None = None) -> Source:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise AmxError(f"A revision applies to a model on the hub, and {model} is a folder")
        return Source(str(path.absolute()), path.absolute())
    if path.exists():
        raise AmxError(f"{model} is a file: name the checkpoint's folder")
    name = str(model)
    if not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise AmxError(f"There is no folder {model}")
    folder = _snapshot(name, revision, _DESCRIPTIONS)
    return Source(name, folder, commit=folder.name)


def _snapshot(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # Which HTTP library's errors arrive depends on the hub's version.
        raise AmxError(f"{name} is no folder, and the hub does not give it: {error}") from error
