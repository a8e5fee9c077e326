import os

import pytest

from onnxruntime_ep_amx.running import resources, sessions

GIB = 2**30
V2_MOUNT = "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"
# As Docker mounts them: the container's own group is the top.
V1_MOUNTS = (
    "36 27 0:32 / /sys/fs/cgroup rw - tmpfs tmpfs rw,mode=755\n"
    "37 36 0:33 /docker/app /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "40 36 0:36 /docker/app /sys/fs/cgroup/memory ro master:7 - cgroup cgroup rw,memory\n"
    "46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V2, V2_CONTAINER = ("0::/pod/app\n", V2_MOUNT), ("0::/\n", V2_MOUNT)
V1 = "5:memory:/docker/app\n4:cpu,cpuacct:/docker/app\n3:cpuset:/other\n0::/\n", V1_MOUNTS
V1_NESTED = V1[0].replace("/app", "/app/inner"), V1_MOUNTS


def v1_quota(quota, group=""):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture
def confine(tmp_path, monkeypatch):
    def confine(system, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files["proc/self/cgroup"], files["proc/self/mountinfo"] = system
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
        monkeypatch.setattr(resources, "_ROOT", tmp_path)

    return confine


@pytest.mark.parametrize(
    ("system", "files", "allowed_cores", "threads"),
    [
        (V2, {"pod/app/cpu.max": "200000 100000"}, 64, 2),
        (V2, {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 64, 3),
        (V2_CONTAINER, {"cpu.max": "50000 100000"}, 64, 1),
        (V2, {"pod/app/cpu.max": "800000 100000"}, 4, 4),
        (V1, v1_quota(200000), 64, 2),
        (V1, v1_quota(-1), 64, 64),
        (V1_NESTED, v1_quota(800000) | v1_quota(300000, "inner"), 64, 3),
        (V2, {}, 6, 6),
    ],
)
def test_default_threads_follow_affinity_and_the_quota(
    system, files, allowed_cores, threads, confine, monkeypatch
):
    confine(system, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed_cores)))
    assert resources.default_threads() == threads


@pytest.mark.parametrize(
    ("system", "files", "gibibytes"),
    [
        (V2_CONTAINER, {"memory.max": GIB, "memory.high": "max"}, 1),
        (V2, {"pod/app/memory.max": "max", "pod/memory.max": 2 * GIB}, 2),
        (V2, {"pod/app/memory.high": GIB, "pod/app/memory.max": 2 * GIB}, 1),
        (V2, {"pod/other/memory.max": GIB, "pod/app/memory.max": 100 * GIB}, 64),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
        (V1, {"memory/memory.stat": f"rss 5\nhierarchical_memory_limit {3 * GIB}"}, 3),
        (V1_NESTED, {"memory/inner/memory.limit_in_bytes": GIB}, 1),
        (V1_NESTED, {"memory/memory.limit_in_bytes": 2 * GIB}, 2),
    ],
)
def test_memory_is_the_machines_or_the_tightest_groups(
    system, files, gibibytes, confine, monkeypatch
):
    confine(system, files)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**24, "SC_PAGE_SIZE": 4096}.get)
    assert resources.memory_limit() == gibibytes * GIB


def test_a_session_gets_the_default_threads(exported, monkeypatch):
    monkeypatch.setattr(sessions, "default_threads", lambda: 3)
    model_file = exported("classifier").folder / "model.onnx"
    for asked, given in ((None, 3), (1, 1)):
        options = sessions.open_session(model_file, asked).get_session_options()
        assert options.intra_op_num_threads == given
