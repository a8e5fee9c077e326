"""A long run is paused for other lanes and cancelled with its client, and keeps its bits."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.running.gate import Gate, State
from tests.serving import servers
from tests.serving.servers import receive, wait_until

LONG = "good bad " * 450


@pytest.fixture(scope="module")
def embedder(folders):
    return amx.Embedder(folders["embedder"], threads=2, max_tokens=1000, kv_cache_mb=0)


@pytest.fixture
def worker():
    with ThreadPoolExecutor(1) as thread:
        gate = thread.submit(Gate).result()
        yield thread, gate
        gate.set(State.OPEN)


def test_another_run_passes_one_that_is_paused(embedder, worker):
    thread, gate = worker
    gate.set(State.CLOSED)
    paused = thread.submit(embedder.encode, ["good"])
    expected = [embedder.encode(["good"]) for _ in range(20)][-1]
    assert not paused.done()
    gate.set(State.OPEN)
    assert np.array_equal(paused.result(), expected)


def test_pauses_change_no_bit(folders, worker, isa):
    embedder = amx.Embedder(folders["embedder"], threads=2, max_tokens=1000, kv_cache_mb=0)
    thread, gate = worker
    expected, pause = embedder.encode([LONG]), threading.Event()
    running = thread.submit(embedder.encode, [LONG])
    while not running.done():
        for state in (State.CLOSED, State.OPEN):
            gate.set(state)
            pause.wait(1e-4)
    assert np.array_equal(running.result(), expected)


def test_a_cancelled_run_fails_and_the_next_is_right(embedder, worker):
    thread, gate = worker
    gate.set(State.CLOSED)
    paused = thread.submit(embedder.encode, [LONG])
    gate.set(State.CANCELLED)
    with pytest.raises(RunError, match="cancelled"):
        paused.result()
    gate.set(State.OPEN)
    assert np.array_equal(thread.submit(embedder.encode, [LONG]).result(), embedder.encode([LONG]))


@pytest.fixture
def stuck(start, folders, monkeypatch):
    """A server in the middle of a long text's batch, which lasts until it is let go."""
    server = start([folders["embedder"]], batch_tokens=32, max_tokens=1000)
    served, outcomes = server.service.models[0], []
    run = served.run

    def noting(*arguments):
        outcomes.append("failed")
        outputs = run(*arguments)
        outcomes[-1] = "ran"
        return outputs

    monkeypatch.setattr(served, "run", noting)
    held = servers.Gate(monkeypatch, served, "run")
    connection = server.send("/embed", {"inputs": LONG})
    held.wait_for_call()
    monkeypatch.setattr(served, "run", run)
    yield server, connection, held, outcomes
    held.let_go()


def test_shorter_texts_of_any_size_pass_a_batch_that_does_not_end(stuck, embedder):
    server, connection, held, _ = stuck
    for text in ("good", "good " * 50, "good " * 200):
        assert np.array_equal(
            np.float32(server.post("/embed", inputs=text)), embedder.encode([text])
        )
    held.let_go()
    assert np.array_equal(np.float32(receive(connection).body), embedder.encode([LONG]))


def test_the_run_of_a_client_that_has_left_is_cancelled(stuck, caplog):
    server, connection, held, outcomes = stuck
    connection.close()
    wait_until(lambda: server.metric("amx_requests_total", status="499") == 1)
    held.let_go()
    assert server.ask("/embed", {"inputs": LONG}).status == 200
    assert outcomes == ["failed"]
    assert not caplog.text
