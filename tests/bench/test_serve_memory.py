"""The benchmark of the server's memory runs whole on a tiny model."""

from bench import serve_memory
from tests.bench.test_serve import FOLDER, QUESTIONS


def test_a_large_text_adds_little(capsys, monkeypatch):
    requests = serve_memory.requests
    monkeypatch.setattr(serve_memory, "requests", lambda *given: [next(requests(*given))])
    (added,) = serve_memory.large(str(FOLDER), ["Chinese"])
    assert serve_memory.LARGE_BYTES < added < serve_memory.MOST_ADDED_BYTES
    assert "/embed  |    200" in capsys.readouterr().out


def test_memory_is_sampled_under_overload(capsys, monkeypatch):
    monkeypatch.setattr(serve_memory, "OVERLOAD", 0.2)
    ((own, mapped),) = serve_memory.flat(str(FOLDER), QUESTIONS, seconds=1.5)
    assert own > 0 < mapped and "of 200" in capsys.readouterr().out
