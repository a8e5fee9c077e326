"""From the model that a user names to an exported folder, made in the cache if need be."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxruntime_ep_amx.messages import AmxError, RunError, log
from onnxruntime_ep_amx.stored import cache
from onnxruntime_ep_amx.stored.cache import Entry
from onnxruntime_ep_amx.stored.checksums import digest
from onnxruntime_ep_amx.stored.folder import (
    MODEL_FILE,
    StrPath,
    has_checkpoint_weights,
    is_exported,
    read_manifest,
)
from onnxruntime_ep_amx.stored.revisions import Revisions


def exported_folder(model: StrPath, task: str | None = None, revision: str | None = None) -> Path:
    """`model` itself, if it is exported. Without `task`, a checkpoint gets the one it declares.

    A checkpoint's folder is exported again when it changes. Without `revision`, a hub name keeps
    the commit that it had on its first use, and is not looked up again.
    """
    if (checkpoint := _checkpoint(model, task, revision)) is None:
        return Path(model).expanduser()  # Opening it says what is wrong, if it is not ours.
    entry = checkpoint.entry(task)
    checkpoint.note_use()
    return entry.folder


def declared_task(model: StrPath, revision: str | None = None) -> str:
    """What a folder was exported for, or a checkpoint says that it is for. Nothing is exported."""
    if checkpoint := _checkpoint(model, None, revision):
        return checkpoint.declared_task()
    return read_manifest(Path(model).expanduser()).task


def _checkpoint(model: StrPath, task: str | None, revision: str | None) -> "_Checkpoint | None":
    """None for a folder that holds a graph."""
    name, path = full_name(model), Path(model).expanduser()
    if revision is not None and path.exists():
        raise AmxError(f"A revision applies to a model on the hub, and {model} is a folder")
    is_graph = (path / MODEL_FILE).exists() and not has_checkpoint_weights(path.iterdir())
    if is_graph or is_exported(path):
        return None
    if not is_on_hub(name):
        return _Checkpoint(name)
    if (commit := Revisions(name).commit(revision, task)) is None:
        from onnxruntime_ep_amx.export.sources import locate

        commit = str(locate(name, revision).commit)
    return _Checkpoint(name, revision, commit)


def full_name(model: StrPath) -> str:
    """A hub name as it is, and a path so that it holds in any working directory."""
    path = Path(model).expanduser()
    return model if isinstance(model, str) and not path.exists() else str(path.absolute())


def is_on_hub(name: str) -> bool:
    return not Path(name).is_absolute()


class _Checkpoint:
    """A folder, or one commit of a hub name, and its entries in the cache: one for each task."""

    def __init__(self, name: str, revision: str | None = None, commit: str | None = None) -> None:
        self._name, self._revision, self._commit = name, revision, commit

    def entry(self, task: str | None) -> Entry:
        if entry := self._find(task):
            return entry
        try:
            # Another process may be making the same entry, and call its task by the other name.
            with cache.locked(cache.place_for(self._name, ["exports", self._name])):
                return self._find(task) or cache.cached(
                    self._name,
                    ["export", self._name, self._commit, task],
                    lambda folder: self._export(folder, task),
                    self._is_current,
                    lambda entry: self._is_superseded(entry, task),
                )
        except (AmxError, RunError) as error:
            if entry := self._fallback(task, error):
                return entry
            raise

    def declared_task(self) -> str:
        if known := [entry for entry in self._entries() if "declared" in entry.facts]:
            return str(known[0].facts["declared"])
        from onnxruntime_ep_amx.export import read_declared_task

        self._check_available()
        return read_declared_task(
            self._name, self._commit, lambda base: Revisions(base).commit_as_base_of(self._name)
        )

    def note_use(self) -> None:
        if self._commit:
            Revisions(self._name).note_use(self._revision, self._commit)

    def _fallback(self, task: str | None, error: Exception) -> Entry | None:
        """What serves in place of an entry that cannot be made, as without the checkpoint."""
        usable = [entry for entry in self._entries() if entry.is_usable()]
        if older := [entry for entry in usable if _is_for(entry, task)]:
            log.warning(
                f"{self._name} runs on the graph that it had, since it cannot be exported again "
                f"for a faster one: {error}"
            )
            return older[0]
        if not all(entry.is_whole() for entry in self._entries()):
            raise RunError(f"The cache's copy of {self._name} is damaged. {error}") from error
        if task or len(usable) != 1:
            return None
        log.warning(
            f"{self._name} is used to {usable[0].facts['task']}, as it was before, since it "
            f"cannot be exported for the task that it declares: {error}"
        )
        return usable[0]

    def _find(self, task: str | None) -> Entry | None:
        fitting = (e for e in self._entries() if _is_for(e, task) and not e.has_older_graph)
        return next(filter(Entry.is_usable, fitting), None)

    def _entries(self) -> list[Entry]:
        return list(filter(self._is_current, cache.entries(self._name)))

    def _is_current(self, entry: Entry) -> bool:
        facts = entry.facts
        try:
            return facts["commit"] == self._commit and all(
                _digests(Path(each["folder"]), each["patterns"]) == each["digests"]
                for each in facts["folders"]
            )
        except (KeyError, OSError):  # Another release's facts, or a file that cannot be read.
            return False

    def _is_superseded(self, entry: Entry, task: str | None) -> bool:
        """Whether the new entry for `task` leaves no use for this one.

        Its files have changed, its graph is older, or its branch has moved and the name itself does
        not need it.
        """
        commit = entry.facts.get("commit")
        if commit == self._commit:
            return not self._is_current(entry) or (entry.has_older_graph and _is_for(entry, task))
        follows_branch = self._revision and entry.facts.get("revision") == self._revision
        return bool(follows_branch) and commit not in Revisions(self._name).first_used.values()

    def _export(self, folder: Path, task: str | None) -> dict[str, Any]:
        from onnxruntime_ep_amx.export import ExportOptions, write_export

        self._check_available()
        log.info(f"Exporting {self._name} into the cache, once")
        bases = {}

        def base_commit(name: str) -> str | None:
            bases[name] = Revisions(name)
            return bases[name].commit_as_base_of(self._name)

        export = write_export(
            self._name,
            folder,
            ExportOptions(task=task),
            revision=self._commit,
            base_revision=base_commit,
        )
        folders = []
        for source in export.sources:
            if source.commit is None:
                patterns, digests = sorted(source.wanted), _digests(source.folder, source.wanted)
                if changed := source.changed_files():
                    raise RunError(f"{changed[0]} changed while it was being exported: try again")
                folders.append({"folder": source.name, "patterns": patterns, "digests": digests})
            elif source.name in bases:
                bases[source.name].note_use(None, source.commit)
        return {
            "task": read_manifest(folder).task,
            "declared": export.declared_task,
            "revision": self._revision,
            "commit": self._commit,
            "folders": folders,
        }

    def _check_available(self) -> None:
        from onnxruntime_ep_amx.export.sources import locate

        if self._commit and self._revision is None:
            try:
                locate(self._name, self._commit)
            except AmxError as error:
                raise AmxError(
                    f"{error}\nIt was first used at {self._commit}. After `ort-amx cache "
                    f"{self._name} --clear` it is the newest revision, whose results may differ"
                ) from error


def _is_for(entry: Entry, task: str | None) -> bool:
    return bool(entry.facts["task"] == (task or entry.facts["declared"]))


def _digests(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    """Of the files that match. One that appears later changes the result too."""
    files = {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}
    return {str(file.relative_to(folder)): digest(file) for file in files}
