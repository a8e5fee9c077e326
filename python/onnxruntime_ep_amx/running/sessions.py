"""ONNX Runtime sessions with our operators, on as many threads as this process may really use."""

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import onnxruntime as ort

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError, log
from onnxruntime_ep_amx.running.runtime import get_library_path, selected_isa

warn_once = functools.cache(log.warning)


def open_session(
    model_file: Path, threads: int | None = None, config: Mapping[str, str] | None = None
) -> ort.InferenceSession:
    if threads is not None and threads < 1:
        raise AmxError(f"threads must be at least 1, not {threads}")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or default_threads()
    options.enable_mem_pattern = False  # Our shapes depend on the data, not only on its shape.
    options.log_severity_level = 4  # Errors are raised too, and our warnings become notices.
    # By default idle threads spin for so long that a second model, such as the reranker after an
    # embedder, runs at half its speed. This still spans the gap between two decoding steps.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    log_notices()
    try:
        options.register_custom_ops_library(get_library_path())
        return ort.InferenceSession(model_file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise AmxError(f"Cannot open {model_file}: {error}") from error


def log_notices() -> None:
    """What the library would write to ONNX Runtime's log, for a session that silences it."""
    selected_isa()  # Refuses a bad ORT_AMX_ISA in its own words.
    for message in _native.notices():
        warn_once(message)


def default_threads() -> int:
    """The tightest limit on this process. ONNX Runtime alone would count the host's cores."""
    limits = [len(os.sched_getaffinity(0)), *cgroup_quotas(Path("/")), *_ray_share()]
    return max(1, int(min(limits)))


def cgroup_quotas(root: Path) -> Iterator[float]:
    """The CPU quotas of this process's control groups and their ancestors, in cores."""
    mount = root / "sys/fs/cgroup"
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                yield from _quotas(mount, Path(group), ["cpu.max"])
            elif "cpu" in controllers.split(","):
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
                yield from _quotas(mount / "cpu", Path(group), files)


def _quotas(mount: Path, group: Path, files: list[str]) -> Iterator[float]:
    for ancestor in (group, *group.parents):
        folder = mount / ancestor.relative_to("/")
        with suppress(OSError):  # A container sees only its own part of the hierarchy.
            quota, period = " ".join((folder / name).read_text() for name in files).split()
            if quota not in ("max", "-1"):
                yield int(quota) / int(period)


def _ray_share() -> Iterator[float]:
    """The CPUs that Ray has reserved for this worker, which it does not enforce."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.get_task_id() or context.get_actor_id():
            yield context.get_assigned_resources().get("CPU", 0)
