"""The cores and the memory that this process may really use, which in a container are few."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")


def default_threads() -> int:
    """The tightest limit on this process. ONNX Runtime alone would count the host's cores."""
    limits = [len(os.sched_getaffinity(0)), *_cpu_quotas(), *_ray_share()]
    return max(1, int(min(limits)))


def memory_limit() -> int:
    """In bytes: the machine's memory, or the tightest limit of a control group."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory"):
        words = _words(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        # Version 1 also tells the limits of the groups above, which a container cannot see.
        if "hierarchical_memory_limit" in (stats := _words(group, "memory.stat")):
            words.append(stats[stats.index("hierarchical_memory_limit") + 1])
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def _cpu_quotas() -> Iterator[float]:
    for group in _groups("cpu"):
        match _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # No limit is max, or -1.
                yield int(quota) / int(period)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and their ancestors, of version 1 or 2."""
    own: dict[str, Path] = {}
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _read(_ROOT / "proc/self/mountinfo").splitlines():
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container's mount shows only the part of the hierarchy from `top` down.
            inside = own[kind].relative_to(top) if own[kind].is_relative_to(top) else Path()
            for ancestor in (inside, *inside.parents):
                yield _ROOT / mount.lstrip("/") / ancestor


def _words(group: Path, *files: str) -> list[str]:
    return [word for name in files for word in _read(group / name).split()]


def _read(file: Path) -> str:
    with suppress(OSError):  # Each version has its own files, and a sandbox may have none.
        return os.fsdecode(file.read_bytes())
    return ""


def _ray_share() -> Iterator[float]:
    """The CPUs that Ray has reserved for this worker, which it does not enforce."""
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.get_task_id() or context.get_actor_id():
            yield context.get_assigned_resources().get("CPU", 0)
