"""One file for each task of task_table.py, on what `base/` has for all of them."""

from importlib import import_module

from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.task_table import TASKS
from onnxruntime_ep_amx.tasks.base.task import AnyTask


def load_task(name: str) -> type[AnyTask]:
    """Imports that task and no other. Its file's first public name is its pipeline."""
    if name not in TASKS:
        raise AmxError(f"This release has no task {name!r}: upgrade onnxruntime-ep-amx")
    pipeline = getattr(import_module(f"{__name__}.{name}"), TASKS[name].public[0])
    task: type[AnyTask] = pipeline.TASK
    return task
