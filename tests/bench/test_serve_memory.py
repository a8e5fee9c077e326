"""The benchmark of the server's memory runs whole on a tiny model."""

from bench.server import memory
from tests.bench.test_serve import FOLDER, QUESTIONS


def test_a_large_text_adds_little(capsys, monkeypatch):
    requests = memory.requests
    monkeypatch.setattr(memory, "requests", lambda *given: [next(requests(*given))])
    (added,) = memory.large(str(FOLDER), ["Chinese"])
    assert memory.LARGE_BYTES < added < 200e6
    assert "/embed  |    200" in capsys.readouterr().out


def test_memory_is_sampled_under_overload(capsys, monkeypatch):
    monkeypatch.setattr(memory, "OVERLOAD", 0.2)
    ((own, mapped),) = memory.flat(str(FOLDER), QUESTIONS, seconds=1.5)
    assert own > 0 < mapped and "of 200" in capsys.readouterr().out
