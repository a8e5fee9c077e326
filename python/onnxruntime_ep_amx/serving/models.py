"""The models that a server holds: opened, checked and warm."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.serving.cuts import CutLog
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.sharing import Sharing
from onnxruntime_ep_amx.stored.changes import WatchedFile
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import WEIGHTS_FILE, StrPath, read_manifest
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.tasks import load_task
from onnxruntime_ep_amx.tasks.base.options import Settings
from onnxruntime_ep_amx.tasks.base.task import AnyTask
from onnxruntime_ep_amx.tasks.zero_shot import kind_of
from onnxruntime_ep_amx.text.encoding import Encoded

ZERO_SHOT = "classify by given labels, as one for NLI or one that embeds can,"

_ARGUMENT = re.compile(rf"(?:([\w./:-]+)=)?(?:({'|'.join(TASKS)}):)?(.*)", re.DOTALL)
_KEPT_VARIANTS = 64

TaskT = TypeVar("TaskT", bound=AnyTask)


class Located(NamedTuple):
    """A model that is exported, and not yet opened."""

    name: str
    source: str  # As the operator wrote it, which a request may name too.
    folder: Path
    task: str


def locate(arguments: Sequence[StrPath], revision: str | None = None) -> list[Located]:
    """Each argument is [NAME=][TASK:]MODEL[@REVISION]. `revision` is for a lone model."""
    if revision is not None and len(arguments) > 1:
        raise AmxError("A revision is one model's: with several, write MODEL@REVISION")
    return [_locate(argument, revision) for argument in arguments]


class ServedModel:
    """`task` is the one that it was opened for. Its session serves any other that it can do."""

    def __init__(self, located: Located, settings: Mapping[str, Any], shares_cores: bool) -> None:
        self.name, source, folder, name = located
        self.names = {self.name, source}
        self.cut_log = CutLog(self.name)
        weights = folder / WEIGHTS_FILE  # A small graph holds its weights itself.
        self._weights = WatchedFile(weights) if weights.exists() else None
        if not check_weights(folder):
            log.warning(f"{source} holds no checksums, so its weights are not checked")
        kind = load_task(name)
        self.task = kind.open(folder, kind.SETTINGS(**settings), shares_cores=shares_cores)
        self.model, self.sharing = self.task.model, Sharing(self.task)
        self._tasks = {name: self.task}
        for other in (load_task(it).variant(self.model.manifest) for it in TASKS.keys() - {name}):
            with suppress(AmxError):
                other.check_export(folder, self.model.manifest, other.SETTINGS())
                self._tasks[other.NAME] = other(self.model, other.SETTINGS())
        self._variant = lru_cache(_KEPT_VARIANTS)(lambda kind, its, _key: kind(self.model, its))
        self.task.warm_up()

    @property
    def tasks(self) -> Collection[str]:
        return [*self._tasks, *[ZERO_SHOT] * bool(kind_of(self.model))]

    def as_task(
        self, kind: type[TaskT], settings: Settings | None = None, cache_key: str | None = None
    ) -> TaskT:
        """Requests with the same settings and key get one object: its batches, and its memory."""
        task = self._variant(kind, settings, cache_key) if settings else self._tasks[kind.NAME]
        return cast(TaskT, task)

    def check_health(self) -> None:
        if self._weights and self._weights.is_overwritten():
            message = f"The weights of {self.name} were overwritten in place: restart the server"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def run(self, rows: Sequence[Encoded], task: AnyTask, keep: Keep) -> list[Floats]:
        self.check_health()
        return list(task.run(rows, keep))


def choose_model(
    models: Sequence[ServedModel], name: str | None, tasks: Collection[str]
) -> ServedModel:
    """The one that is named, or else the first that does one of `tasks`.

    Clients must name a model, and many have a default. So a name that no model has gets the model
    for `tasks`, if there is only one.
    """
    named = [each for each in models if name in each.names]
    able = [each for each in named or models if any(task in tasks for task in each.tasks)]
    best = [each for each in able if each.task.NAME in tasks] or able
    if not best:
        could = "classify" in tasks and any(ZERO_SHOT in each.tasks for each in named or models)
        wanted = " or ".join(tasks) + (", or labels of your own" if could else "")
        raise AmxError(f"This needs a model to {wanted}. The server has {_listed(models)}")
    if name is not None and not named:
        if len(best) > 1:
            raise no_such_model(models)
        warn_once(f"A request names another model, and gets the only one for it, {best[0].name}")
    return best[0]


def no_such_model(models: Sequence[ServedModel]) -> Refusal:
    message = f"No model has that name. The server has {_listed(models)}"
    return Refusal(HTTPStatus.NOT_FOUND, message, "model_not_found")


def _listed(models: Sequence[ServedModel]) -> str:
    return ", ".join(f"{each.name} ({each.task.NAME})" for each in models)


def _locate(argument: StrPath, revision: str | None) -> Located:
    name, task, source = _parse(argument)
    model, path = source, Path(source).expanduser()
    if "@" in source and not path.exists():  # No hub name holds one.
        if revision is not None:
            raise AmxError(f"{source} names its revision already")
        model, _, revision = source.rpartition("@")
        if not model or not revision:
            raise AmxError(f"{source} is neither a folder nor MODEL@REVISION")
    folder = exported_folder(model, task, revision)
    name = name or (path.resolve().name if path.exists() else model)
    if (task := task or read_manifest(folder).task) in TASKS and not TASKS[task].forms:
        raise AmxError(f"The server's routes take texts, and {source} is a model to {task}")
    return Located(name, source, folder, task)


def _parse(argument: StrPath) -> tuple[str | None, str | None, str]:
    match = _ARGUMENT.fullmatch(os.fspath(argument))
    if not match or Path(argument).exists():
        return None, None, os.fspath(argument)
    return match[1], match[2], match[3]
