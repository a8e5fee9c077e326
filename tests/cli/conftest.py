import sys
from typing import NamedTuple

import pytest

from onnxruntime_ep_amx.cli import main
from tests.support.folders import exported  # noqa: F401


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs `ort-amx` in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["ort-amx", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        result = Result(stop.value.code, *capsys.readouterr())
        assert status in (None, result.status), result.err
        return result

    return run


@pytest.fixture
def small_windows(monkeypatch):
    """Of 256 short rows, as a large model has."""
    monkeypatch.setattr("onnxruntime_ep_amx.jobs.scoring._MOST_BATCHES_PER_WINDOW", 1)


@pytest.fixture
def classify(cli, exported):  # noqa: F811
    folder = exported("classifier").folder
    return lambda *arguments, **expected: cli("classify", folder, *arguments, **expected)
