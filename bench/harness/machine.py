"""The CPU that a figure was measured on, and the memory that this process holds."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

from onnxruntime_ep_amx import _native

THREADS = 2
RELEASE = version("onnxruntime-ep-amx")


def cpu_name() -> str:
    """The CPU's name, with its family and model, since virtual machines often blur the name."""
    cpu = _fields("/proc/cpuinfo")
    if "cpu family" not in cpu:
        return f"{platform.machine()} (part {cpu.get('CPU part', 'unknown')})"
    return f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})"


def cpu_flags() -> set[str]:
    cpu = _fields("/proc/cpuinfo")
    return set(cpu.get("flags", cpu.get("Features", "")).split())


def has_bf16() -> bool:
    return bool(cpu_flags() & {"amx_bf16", "avx512_bf16", "bf16"})


def setting() -> str:
    """What a figure was measured with."""
    threads = f"{THREADS} threads of {cpu_name()}"
    return f"{threads}, {_native.selected_isa()} back end, release {RELEASE}"


def pin_to_cores(count: int = THREADS) -> list[int]:
    """Keep this thread, and those it starts, on `count` CPUs: whole cores where there are some."""

    def shares_an_earlier_core(cpu: int) -> bool:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return int(siblings.read_text().replace("-", ",").split(",")[0]) != cpu

    cpus = sorted(sorted(os.sched_getaffinity(0)), key=shares_an_earlier_core)[:count]
    os.sched_setaffinity(0, cpus)
    return cpus


def resident_bytes() -> int:
    return status_bytes("VmRSS")


def peak_bytes() -> int:
    """The most memory this process has had resident, the pages of mapped files included."""
    return status_bytes("VmHWM")


def mapped_bytes() -> int:
    """The resident pages of mapped files, which processes share: weights and libraries."""
    return status_bytes("RssFile") + status_bytes("RssShmem")


def status_bytes(name: str, process: int | str = "self") -> int:
    return int(_fields(f"/proc/{process}/status")[name].removesuffix("kB")) * 1024


def _fields(path: str) -> dict[str, str]:
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}
