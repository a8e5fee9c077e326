"""Limits, the key, health and the process."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.serving import listening
from tests.serving.servers import Client, receive, wait_until


def test_a_request_past_a_limit_is_refused_and_one_at_it_is_not(start, folders):
    server = start(folders["embedder"], max_body_bytes=100, max_texts=12, max_queued_tokens=30)

    def error(body):
        reply = server.ask("/embed", body)
        assert reply.status in (200, 413)
        return reply.body["error"] if reply.status == 413 else None

    assert not error(b'{"inputs": "good"}'.ljust(100))
    assert "max_body_bytes" in error(b'{"inputs": "good"}'.ljust(101))
    assert "max_body_bytes" in error(iter([b" " * 60] * 2))  # In chunks, of no stated length.
    assert not error({"inputs": ["a"] * 12})
    assert "max_texts" in error({"inputs": ["a"] * 13})
    assert not error({"inputs": "#" * 29})
    assert "max_queued_tokens" in error({"inputs": "#" * 30})
    assert server.metric("amx_queued_tokens") == 0


def test_a_query_in_a_template_counts_once_for_each_document(server):
    reply = server.ask("/rerank", {"query": " " * 20_000, "texts": [""] * 2000})
    assert (reply.status, reply.body["error"][:12]) == (413, "Counted once")


def test_a_query_that_is_read_once_counts_once(start, exported):
    server = start(exported("one_logit").folder, max_body_bytes=2000, max_tokens=16)
    assert len(server.post("/rerank", query="good " * 200, texts=["bad"] * 100)) == 100


def test_a_body_that_never_comes_gives_its_place_up(server, monkeypatch):
    monkeypatch.setattr("onnxruntime_ep_amx.serving.bodies.CLIENT_SECONDS", 0.01)
    assert server.ask("/embed", b"{", {"Content-Length": "9"}).status == 408
    assert server.metric("amx_open_requests") == 0


def test_only_health_needs_no_key(start, folders, monkeypatch):
    monkeypatch.setenv("ORT_AMX_API_KEY", "sesame")
    server = start(folders["embedder"])
    assert server.ask("/health").status == 200
    body = {"inputs": "good"}
    for given in ("", "Bearer", "Bearer sesam", "Bearer sesamé", "Basic sesame"):
        assert server.ask("/embed", body, {"Authorization": given}).status == 401
    for path in ("/info", "/metrics", "/v1/models", "/models/out/info"):
        assert server.ask(path).status == 401
    assert server.ask("/embed", body, {"Authorization": "Bearer sesame"}).status == 200
    with pytest.raises(ValueError, match="key is empty"):
        amx.create_app(folders["embedder"], api_key="")


def test_metrics_hold_no_word_of_a_client(server):
    for path in ("/secret", "/models/secret/embed", "/embed?secret"):
        server.ask(path, {"inputs": "secret"})
    assert server.metric("amx_requests_total", route="/embed", status="200")
    assert server.metric("amx_request_seconds_count", route="/embed")
    assert b"secret" not in server.ask("/metrics").body


def test_damaged_weights_are_never_served(start, exported, tmp_path):
    folder = shutil.copytree(exported("classifier").folder, tmp_path / "model")
    replaced = start(folder)
    amx.export_model(exported("classifier").checkpoint, folder)
    assert replaced.ask("/health").status == 200  # It keeps the files that it has opened.

    overwritten = start(folder)
    with (folder / "model.onnx_data").open("r+b") as weights:
        weights.write(b"damage")
    assert overwritten.ask("/health").status == 503
    assert overwritten.ask("/predict", {"inputs": "good"}).status == 503
    with pytest.raises(ValueError, match="does not match its checksum"):
        amx.create_app(folder)


@pytest.mark.parametrize(
    ("host", "has_key", "warns"),
    [("127.0.0.1", False, False), ("0.0.0.0", True, False), ("0.0.0.0", False, True)],
)
def test_an_open_server_without_a_key_warns(monkeypatch, caplog, host, has_key, warns):
    class NeverListening:
        def getsockname(self):
            return host, 8000

        def listen(self):
            pass

    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    listening.serve(None, NeverListening(), has_key=has_key)
    assert ("ORT_AMX_API_KEY" in caplog.text) == warns


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ValueError, match="in use"):
        listening.bind(*taken.getsockname())


def test_the_command_finishes_what_it_has_accepted_on_sigterm(folders):
    command = [Path(sys.executable).with_name("ort-amx"), "serve", folders["embedder"]]
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening on http://127.0.0.1:")
            server = Client(int(line.rpartition(":")[2]))
            assert str(folders["embedder"]) in Path(f"/proc/{process.pid}/maps").read_text()
            # The end of its body is held back until the server has stopped listening.
            body = b'{"inputs": "secret"}'
            accepted = server.send("/embed", body[:-1], {"Content-Length": str(len(body))})
            wait_until(lambda: server.metric("amx_open_requests") == 1)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_closed(server.port))
            accepted.send(body[-1:])
            assert receive(accepted).status == 200
            assert (process.wait(), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
