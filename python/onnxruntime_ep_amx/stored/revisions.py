"""Which commit a hub name means: the one that it meant when it was first used.

An index of vectors fits only the weights that made it. So the commit has a file of its own, which
outlives the cache's entries and the release that made them.
"""

import json
import os
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored import cache
from onnxruntime_ep_amx.stored.folder import CONFIG_FILE, read_json, read_manifest
from onnxruntime_ep_amx.stored.validation import parse

_COMMIT = re.compile("[0-9a-f]{40}")
_HUB_TIMEOUT_SECONDS = 10
_NO_TASK = ""


@dataclass(frozen=True)
class _Record:
    # By the task that was asked for: 0.2.0 looked the name up again for each.
    first_used: dict[str, str] = field(default_factory=dict)
    branches: dict[str, str] = field(default_factory=dict)  # And tags: where each was last seen.


class Revisions:
    """What is known of one hub name."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._file = cache.place_for(name, ["revisions", name]).with_suffix(".json")
        record = self._read()
        self.first_used, self._branches = record.first_used, record.branches
        if not self.first_used and (of_entries := self._of_entries()):
            self.first_used = of_entries
            self._write()

    def commit(self, revision: str | None, task: str | None = None) -> str | None:
        """None if it is not known. The hub is asked only about a branch or a tag."""
        if revision is None:
            oldest = next(iter(self.first_used.values()), None)
            return self.first_used.get(task or _NO_TASK, oldest)
        if _COMMIT.fullmatch(revision):
            return revision

        from huggingface_hub import HfApi

        try:
            info = HfApi().model_info(self._name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
        except Exception:  # Which HTTP library's errors arrive depends on the hub's version.
            return self._branches.get(revision)
        return info.sha

    def commit_as_base_of(self, adapter: str) -> str | None:
        """0.2.0 noted no base's commit, so for its entries the hub's own cache must tell."""
        if self.first_used or all(entry.release for entry in cache.entries(adapter)):
            return self.commit(None)

        from huggingface_hub import try_to_load_from_cache

        config = try_to_load_from_cache(self._name, CONFIG_FILE)
        return Path(config).parent.name if isinstance(config, str) else None

    def note_use(self, revision: str | None, commit: str) -> None:
        if revision is None and not self.first_used:
            self.first_used[_NO_TASK] = commit
            self._write()
        elif revision and commit not in (revision, self._branches.get(revision)):
            self._branches[revision] = commit
            self._write()

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)

    def _of_entries(self) -> dict[str, str]:
        """For a file that is damaged, and for 0.2.0, which wrote none. The oldest comes first."""
        uses = []
        for entry in cache.entries(self._name):
            if (commit := commit_of(entry)) and not entry.facts.get("revision"):
                had_no_task = entry.folder == _place_in_0_2_0(self._name)
                task = _NO_TASK if had_no_task else entry.facts.get("task", _NO_TASK)
                with suppress(OSError):  # Another process has just replaced it.
                    uses.append(((entry.folder / CONFIG_FILE).stat().st_mtime_ns, task, commit))
        return {task: commit for _, task, commit in sorted(uses)}

    def _read(self) -> _Record:
        with suppress(AmxError):
            record = parse(_Record, read_json(self._file), self._file.name)
            if all(
                map(_COMMIT.fullmatch, [*record.first_used.values(), *record.branches.values()])
            ):
                return record
        return _Record()

    def _write(self) -> None:
        record = {"name": self._name, "first_used": self.first_used, "branches": self._branches}
        staged = self._file.with_name(f".{self._file.name}.{secrets.token_hex(4)}")
        with suppress(OSError):  # A cache that cannot be written keeps its entries too.
            with staged.open("w") as opened:
                json.dump(record, opened, indent=2)
                opened.flush()
                os.fsync(opened)
            staged.replace(self._file)


def commit_of(entry: cache.Entry) -> str | None:
    """None if it did not come from the hub, or is too damaged to tell."""
    try:
        return read_manifest(entry.folder).revision
    except AmxError:
        return None


def _place_in_0_2_0(name: str) -> Path:
    """Of the entry for whatever task the checkpoint declared."""
    return cache.place_for(name, ["0.2.0", ["export", name, None]])
