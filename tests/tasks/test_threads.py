import os

import pytest

from onnxruntime_ep_amx.running import sessions

V2, V1 = "0::/pod/app\n", "5:memory:/other\n4:cpu,cpuacct:/docker/app\n"


@pytest.mark.parametrize(
    ("groups", "files", "allowed_cores", "threads"),
    [
        (V2, {"pod/app/cpu.max": "200000 100000\n"}, 64, 2),
        (V2, {"pod/app/cpu.max": "max 100000\n", "pod/cpu.max": "350000 100000\n"}, 64, 3),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 64, 1),
        (V2, {"pod/app/cpu.max": "800000 100000\n"}, 4, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64, 64),
        (V2, {}, 6, 6),
    ],
)
def test_default_threads_follow_affinity_and_the_quota(
    groups, files, allowed_cores, threads, tmp_path, monkeypatch
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    real_quotas = sessions.cgroup_quotas
    monkeypatch.setattr(sessions, "cgroup_quotas", lambda _: real_quotas(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed_cores)))
    assert sessions.default_threads() == threads


def test_a_session_gets_the_default_threads(exported, monkeypatch):
    monkeypatch.setattr(sessions, "default_threads", lambda: 3)
    model_file = exported("classifier").folder / "model.onnx"
    for asked, given in ((None, 3), (1, 1)):
        options = sessions.open_session(model_file, asked).get_session_options()
        assert options.intra_op_num_threads == given
