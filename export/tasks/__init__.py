"""Each module here defines one task's export, as `Export`, and is found by the task's name."""

import functools
import importlib
import pkgutil

from onnxruntime_ep_amx.export.metadata.sentence_transformers import read_st_config
from onnxruntime_ep_amx.export.metadata.source_model import SourceModel
from onnxruntime_ep_amx.export.options import ExportOptions
from onnxruntime_ep_amx.export.task import Evidence, TaskExport
from onnxruntime_ep_amx.messages import AmxError


@functools.cache
def tasks() -> dict[str, type[TaskExport]]:
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").Export for name in names}


def find_task(name: object) -> type[TaskExport]:
    if not isinstance(name, str) or name not in tasks():
        raise AmxError(f"The task must be one of {', '.join(tasks())}, not {name!r}")
    return tasks()[name]


def strongest_evidence(model: SourceModel, options: ExportOptions) -> tuple[str, Evidence]:
    st = read_st_config(model)
    found = ((name, task.evidence(model, options, st)) for name, task in tasks().items())
    return max(found, key=lambda pair: pair[1])


def plan_export(model: SourceModel, options: ExportOptions) -> TaskExport:
    """For the task that was asked for, or else the one with the strongest evidence."""
    declared, evidence = strongest_evidence(model, options)
    name = options.task or declared
    plan = find_task(name)(name, model, options, read_st_config(model), declared_task=declared)
    if evidence is Evidence.NAME and not options.task:
        plan.notices.guesses.insert(0, f"the task is {name}, by the model's name. --task sets it.")
    return plan
