"""The model of the caches, on the patterns of access in cache_model/patterns.cc."""

import json
import os
import platform
import subprocess

import pytest

from tests.emulator.host import HERE

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator is x86 code")

LINE, K, M = 64, 1 << 10, 1 << 20
MODEL = HERE / "cache_model"


@pytest.fixture(scope="module")
def program(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns")
    compiler = [os.getenv("CXX", "c++"), "-std=c++20", "-O1"]
    traced = ["-fsanitize=thread", "-include", MODEL / "traced.h", "-c", MODEL / "patterns.cc"]
    subprocess.run([*compiler, *traced], cwd=folder, check=True)
    linked = [MODEL / "core.cc", "patterns.o", "-Wl,--wrap=madvise,--wrap=free"]
    subprocess.run([*compiler, *linked], cwd=folder, check=True)
    return folder / "a.out"


def run(program):
    lines = subprocess.check_output(program, text=True).splitlines()
    return {counts["name"]: counts for counts in map(json.loads, lines)}


@pytest.fixture(scope="module")
def counted(program):
    return run(program)


KNOWN = {
    "fits L1": {"from_l2": 48 * K, "from_beyond": 48 * K},
    "outgrows L1": {"from_l2": 3 * 52 * K, "from_beyond": 52 * K},
    "fits L2": {
        "from_l2": 6 * M,
        "from_beyond": 2 * M,
        "unprefetched": 2 * M,
        "weights": 0,
        "to_l2": 0,
    },
    "outgrows L2": {"from_beyond": 3 * (2 * M + 128 * K), "to_beyond": 0},
    "12 in a set of L1": {"from_l2": 12 * LINE},
    "13 in a set of L1": {"from_l2": 3 * 13 * LINE, "from_beyond": 13 * LINE},
    "16 in a set of L2": {"from_beyond": 16 * LINE},
    "17 in a set of L2": {"from_beyond": 3 * 17 * LINE},
    "memset": {"from_beyond": M, "to_l2": M - 48 * K, "to_beyond": 0},
    "memcpy": {"from_beyond": M, "to_l2": M // 2 - 48 * K},
    "written back": {"from_beyond": 5 * M, "to_l2": M, "to_beyond": M},
    "prefetched weights": {"from_l2": M, "from_beyond": M, "unprefetched": 0, "weights": M // 4},
    "tiles pass through L1": {"loads": 128, "from_l2": 128 * K, "from_beyond": 96 * K},
    "tiles stream past L1": {"loads": 128, "from_l2": 96 * K, "from_beyond": 96 * K},
    "tiles stored": {"stores": 64, "from_l2": 64 * K, "to_l2": 16 * K},
    "a tile across lines": {"loads": 1, "from_l2": 2 * K},
    # Two threads. If they took turns, these would be a quarter, a quarter and twice as much.
    "each fits L1": {"from_l2": 2 * 4 * 32 * K, "from_beyond": 64 * K},
    "each fits L2": {"from_beyond": 12 * M},
    "in step": {"from_beyond": 4 * M},
    # The long task and 10 others on one thread, and 19 on its sibling.
    "tasks": {"multiplies": 11},
}


@pytest.mark.parametrize("pattern", KNOWN)
def test_known_counts(counted, pattern):
    for name, expected in KNOWN[pattern].items():
        # The lines of the pattern's own variables are counted too.
        own = 2 * LINE if expected >= 16 * K else 0
        assert abs(counted[pattern][name] - expected) <= own, name


def test_small_pages_crowd_some_sets_of_l2(counted):
    # 512 pages fall on 32 groups of sets, and 53% are expected in one that has more than 16.
    assert 0.3 < counted["small pages"]["from_beyond"] / (2 * M) - 1 < 0.75


def test_the_counts_repeat(program, counted):
    assert run(program) == counted
