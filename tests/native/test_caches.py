"""A thread's share of the caches, read from Linux's description of several kinds of machine."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "ep_plugin"

# For each CPU, the size of L1 and the CPUs that share it, and the same of L2.
SIBLINGS = [(48, "0,2", 2048, "0,2"), (48, "1,3", 2048, "1,3")] * 2
HYBRID = [(48, "0-1", 1280, "0-1")] * 2 + [(32, str(cpu), 2048, "2-5") for cpu in range(2, 6)]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    program = tmp_path_factory.mktemp("caches") / "print_caches"
    sources = [HERE / "print_caches.cc", SOURCES / "kernels/cpu.cc"]
    compiler = [os.getenv("CXX", "c++"), "-std=c++20", "-I", SOURCES]
    subprocess.run([*compiler, *sources, "-o", program], check=True)
    return lambda folder, cpus: [
        *map(int, subprocess.check_output([program, folder, *map(str, cpus)]).split())
    ]


def describe(folder, machine):
    for cpu, (l1, l1_cpus, l2, l2_cpus) in enumerate(machine):
        caches = [
            (1, "Data", l1, l1_cpus),
            (1, "Instruction", 16, l1_cpus),
            (2, "Unified", l2, l2_cpus),
            (3, "Unified", 30720, f"0-{len(machine) - 1}"),
        ]
        for index, (level, kind, size, cpus) in enumerate(caches):
            cache = folder / f"cpu{cpu}/cache/index{index}"
            cache.mkdir(parents=True)
            files = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": cpus}
            for name, value in files.items():
                (cache / name).write_text(f"{value}\n")


@pytest.mark.parametrize(
    ("machine", "cpus", "l1", "l2", "sharing_l2"),
    [
        (SIBLINGS, [0, 1, 2, 3], 24, 1024, 2),
        (SIBLINGS, [0, 2], 24, 1024, 2),
        (SIBLINGS, [0, 1], 48, 2048, 1),
        (HYBRID, [0, 1, 2, 3, 4, 5], 24, 512, 4),
        (HYBRID, [0, 2], 32, 1280, 1),
    ],
)
def test_only_the_cpus_that_we_may_use_count(read, tmp_path, machine, cpus, l1, l2, sharing_l2):
    describe(tmp_path, machine)
    assert read(tmp_path, cpus) == [l1 << 10, l2 << 10, sharing_l2, len(cpus)]


def test_caches_that_are_not_described_count_as_unshared(read, tmp_path):
    l1, l2, sharing_l2, _ = read(tmp_path, [0, 1])
    assert 16 << 10 <= l1 < l2 and sharing_l2 == 1
