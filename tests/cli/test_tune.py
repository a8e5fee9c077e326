"""`ort-amx tune`, and the file that it leaves for later sessions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.tools import tuning
from tests.support.reference import padded
from tests.support.sessions import open_raw


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def folder(exported):
    return exported("classifier").folder


def save(folder, blocking):
    gemms = tuning.find_gemms(folder)
    return tuning.save([tuning.Tuned(gemm, blocking, 1, 1) for gemm in gemms])


def logits(folder):
    run, random = open_raw(folder, threads=2), np.random.default_rng(0)
    return [run(padded([list(random.integers(3, 200, n))])) for n in (5, 37, 101, 230)]


def test_tune_saves_a_file_that_sessions_accept(cli, folder, monkeypatch):
    monkeypatch.setattr(tuning, "FINAL_TURNS", 3)
    result = cli("tune", folder)
    assert "At 512 tokens" in result.out
    assert str(_native.tuning_path()) in result.err
    lines = _native.tuning_path().read_text().splitlines()
    assert len(lines) == len(tuning.find_gemms(folder)) + 3
    assert _native.notices() == []


def test_the_search_finds_a_better_blocking(folder, monkeypatch):
    def seconds(_, blocking):
        return (1 if blocking.columns == 256 else 2) * (1 if blocking.rows == 128 else 2)

    monkeypatch.setattr(tuning._Race, "seconds", seconds)
    tuned = tuning.tune(tuning.find_gemms(folder)[-1], threads=1)
    assert (tuned.blocking.rows, tuned.blocking.columns) == (128, 256)
    assert tuned.gain >= 2


@pytest.mark.parametrize("blocking", [(1, 1, 1, True), (1, 1, 1, False), (50, 96, 64, False)])
def test_tuning_never_changes_a_result(folder, isa, blocking):
    untuned = logits(folder)
    save(folder, tuning.Blocking(*blocking))
    assert _native.notices() == []
    np.testing.assert_array_equal(logits(folder), untuned)


def test_a_file_of_version_1_is_read_whole(isa):
    """`ort-amx tune` wrote the fixture, for this folder. Its second line must name this CPU."""
    folder = Path(__file__).parents[1] / "models/format_1/bf16"
    untuned = logits(folder)
    signature, _, *entries = (Path(__file__).parent / "version_1.tuning").read_text().splitlines()
    machine = _native.updated_tuning([]).splitlines()[1]
    whole_l2 = subprocess.check_output(["getconf", "LEVEL2_CACHE_SIZE"], text=True).strip()
    assert machine.endswith(f", L2 {whole_l2}") or whole_l2 in ("0", "undefined")
    text = "\n".join([signature, machine, *entries, ""])
    _native.tuning_path().parent.mkdir(parents=True, exist_ok=True)
    _native.tuning_path().write_text(text)
    assert _native.notices() == [] and _native.updated_tuning([]) == text
    np.testing.assert_array_equal(logits(folder), untuned)


def test_tuning_another_model_keeps_the_first(exported, folder, tmp_path):
    first = set(save(folder, tuning.Blocking(7, 32, 64, True)).read_text().splitlines())
    other = amx.export_model(exported("classifier").checkpoint, tmp_path / "int8", weights="int8")
    assert first < set(save(other, tuning.Blocking(9, 32, 64, True)).read_text().splitlines())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace("tuning 1", "tuning 2"), "another version"),
        (lambda text: text.replace(", L2 ", ", L2 1"), "another CPU"),
        (lambda text: text.removesuffix("end\n"), "cut short"),
        (lambda text: text.replace(" 7 32 64 ", " 0 32 64 "), "damaged"),
        (lambda text: text.replace(" 7 32 64 ", " 7 -32 64 "), "damaged"),
        (lambda text: "", "damaged"),
    ],
)
def test_a_bad_file_is_ignored_with_a_notice(folder, capfd, damage, cause):
    untuned = logits(folder)
    path = save(folder, tuning.Blocking(7, 32, 64, True))
    path.write_text(damage(path.read_text()))
    np.testing.assert_array_equal(logits(folder), untuned)
    said = capfd.readouterr().err
    assert said.count(str(path)) == 1
    assert cause in said


def test_the_task_classes_pass_the_notice_on(folder):
    save(folder, tuning.Blocking(7, 32, 64, True)).write_text("rubbish")
    code = f"import onnxruntime_ep_amx as amx; amx.Classifier({str(folder)!r}).predict(['yes'])"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "ignoring the tuning file" in result.stderr


def test_an_unfused_model_is_refused(cli, exported):
    assert (
        "not a fused model" in cli("tune", exported("classifier", fuse=False).folder, status=1).err
    )
