"""The models that a server holds: opened, checked and warm."""

import copy
import json
import os
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, get_args
from weakref import finalize

from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.running.batching import MarkedRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.running.scores import Floats
from onnxruntime_ep_amx.running.sessions import warn_once
from onnxruntime_ep_amx.running.tagger import Tagger, model_class
from onnxruntime_ep_amx.serving.cuts import CutLog
from onnxruntime_ep_amx.serving.limits import Refusal
from onnxruntime_ep_amx.serving.sharing import Sharing
from onnxruntime_ep_amx.stored.checksums import check_weights
from onnxruntime_ep_amx.stored.folder import WEIGHTS_FILE, StrPath, read_manifest
from onnxruntime_ep_amx.text.encoding import Encoded
from onnxruntime_ep_amx.text.spellings import Spellings

TASKS = get_args(str)
ZERO_SHOT = "classify by given labels, as one that generates can"

_ARGUMENT = re.compile(rf"(?:([\w./:-]+)=)?(?:({'|'.join(TASKS)}):)?(.*)", re.DOTALL)
_WARM_UP_TOKENS = 16
_KEPT_CLASSIFIERS = 64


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
    def __init__(self, located: Located, **settings: Any) -> None:
        """`settings` are for `Model`."""
        self.name, source, folder, task = located
        self.names = {self.name, source}
        self.cut_log = CutLog(self.name)
        self._weights = _WatchedFile(folder / WEIGHTS_FILE)
        if not check_weights(folder):
            log.warning(f"{source} holds no checksums, so its weights are not checked")
        self.model = model_class(task)(folder, task, **settings)
        self.sharing = Sharing(self.model)
        self._with_labels = lru_cache(_KEPT_CLASSIFIERS)(self._make_classifier)
        self._views = {task: self.model}
        if task == "rerank" or (task == "classify" and len(self.model.labels) <= 2):
            # Both give logits, so one session serves both tasks.
            other = copy.copy(self.model)
            other.task = "classify" if task == "rerank" else "rerank"
            self._views[other.task] = other
        self._warm_up()

    @property
    def tasks(self) -> Collection[str]:
        return [*self._views, *[ZERO_SHOT] * self.model.manifest.whole_vocabulary]

    def as_task(self, task: str) -> Model:
        return self._views[task]

    def with_labels(self, template: str | None, spellings: Spellings) -> Model:
        """Requests that ask the same get the same object, and so share batches."""
        return self._with_labels(template, json.dumps(spellings))

    def check_health(self) -> None:
        if self._weights.has_changed():
            message = f"The weights of {self.name} were overwritten in place: restart the server"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, message)

    def run(self, rows: Sequence[Encoded], model: Model, keep: Keep) -> list[Floats]:
        self.check_health()
        if isinstance(model, Tagger):
            return model.token_scores(rows)
        return list(model.run(rows, keep))

    def _make_classifier(self, template: str | None, spellings: str) -> Model:
        return self.model.with_labels(template, json.loads(spellings))

    def _warm_up(self) -> None:
        """Maps the weights and computes a template's fixed start, with no large batch's memory."""
        ids = self.model.encoder.fixed_start() + [0] * _WARM_UP_TOKENS
        ids = ids[: self.model.max_tokens]
        if "generate" in self.tasks:
            next(self.model.marked_logits([MarkedRow(ids, 1)]))
        else:
            self.run([Encoded(ids)], self.model, Keep.REPEATED)


def choose_model(
    models: Sequence[ServedModel], name: str | None, tasks: Collection[str]
) -> ServedModel:
    """The one that is named, or else the first that does one of `tasks`.

    Clients must name a model, and many have a default. So a name that no model has gets the model
    for `tasks`, if there is only one.
    """
    named = [each for each in models if name in each.names]
    able = [each for each in named or models if any(task in tasks for task in each.tasks)]
    best = [each for each in able if each.model.task in tasks] or able
    if not best:
        could = "classify" in tasks and any(ZERO_SHOT in each.tasks for each in named or models)
        wanted = " or ".join(tasks) + (", or labels for one that generates" if could else "")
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
    return ", ".join(f"{each.name} ({each.model.task})" for each in models)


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
    return Located(name, source, folder, task or read_manifest(folder).task)


def _parse(argument: StrPath) -> tuple[str | None, str | None, str]:
    match = _ARGUMENT.fullmatch(os.fspath(argument))
    if not match or Path(argument).exists():
        return None, None, os.fspath(argument)
    return match[1], match[2], match[3]


class _WatchedFile:
    """Tells when a mapped file is written to. A new export replaces it, which does no harm."""

    def __init__(self, path: Path) -> None:
        self._descriptor = None
        if path.exists():  # A small graph holds its weights itself.
            self._descriptor = os.open(path, os.O_RDONLY)
            finalize(self, os.close, self._descriptor)
        self._first = self._state()

    def has_changed(self) -> bool:
        return self._state() != self._first

    def _state(self) -> tuple[int, int] | None:
        if self._descriptor is None:
            return None
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
