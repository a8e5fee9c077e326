"""Who may call, what a request may make the server hold, and for how long."""

import asyncio
import gc
import json
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from fastapi import FastAPI, Request

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running import kv_cache
from onnxruntime_ep_amx.serving import limits
from onnxruntime_ep_amx.serving.events import EventStream
from onnxruntime_ep_amx.serving.hosts import AllowedHosts
from tests.serving.servers import PATIENCE, Client, Gate, listening, receive, wait_until
from tests.support.checkpoints import make_checkpoint

TEXT = {"inputs": "good"}


def is_answered(own, header, value, allowed=()):
    headers = [(header.encode(), value.encode())]
    try:
        AllowedHosts(allowed).check(Request({"type": "http", "server": own, "headers": headers}))
    except limits.Refusal:
        return False
    return True


@pytest.mark.parametrize("own", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_loopback_answers_only_its_own_names(own):
    own = (own, 8000)
    for name in ("localhost", "LocalHost.:80", "app.localhost", "127.0.0.1:8000", "[::1]:8000"):
        assert is_answered(own, "host", name) and is_answered(own, "origin", f"http://{name}")
    foreign = ["example.com", "localhost.example.com", "127.0.0.1.example.com", "notlocalhost"]
    for name in [*foreign, "localhost@example.com", "example.com#.localhost", "192.0.2.1", ""]:
        assert not is_answered(own, "host", name)
        assert not is_answered(own, "origin", f"https://{name}")
    assert not is_answered(own, "origin", "null")


def test_allowed_names_hold_on_every_address():
    container, allowed = ("172.17.0.2", 8000), ["https://ML.example.com:443", "*.example.org"]
    for own in (container, ("/run/amx.sock", None), None):
        assert is_answered(own, "host", "example.com")
    for name in ("ml.example.com:8000", "a.b.example.org", "localhost", "172.17.0.2:8000"):
        assert is_answered(container, "host", name, allowed)
    for name in ("example.com", "badexample.org", "172.17.0.3"):
        assert not is_answered(container, "host", name, allowed)
    assert is_answered(("127.0.0.1", 80), "origin", "null", ["*"])
    for name in ("a,b", "ml*", ""):
        with pytest.raises(ValueError, match="An allowed host is"):
            AllowedHosts([name])


def test_a_web_page_is_refused_without_a_key_in_a_mounted_app_too(server, folders):
    page = {"Origin": "https://example.com"}
    for reply in (server.ask("/embed", TEXT, page), server.ask("/info", None, {"Host": "a.test"})):
        assert reply.status == 403 and "--allow-host" in reply.body["error"]

    settings = {"plain": {}, "named": {"allowed_hosts": "example.com"}, "key": {"api_key": "k"}}
    app = FastAPI()
    for name, its in settings.items():
        app.mount(f"/{name}", amx.create_app(folders["embedder"], threads=1, **its))
    with listening(app) as client:
        headers = page | {"Authorization": "Bearer k"}
        statuses = [client.ask(f"/{name}/embed", TEXT, headers).status for name in settings]
    assert statuses == [403, 200, 200]


def test_an_event_is_one_line_whatever_breaks_its_text_holds():
    text = "".join(each for each in map(chr, range(0x3000)) if len(f"a{each}a".splitlines()) > 1)
    sent = []

    async def events():
        yield {"text": text}

    async def send(message):
        sent.append(message.get("body", b""))

    asyncio.run(EventStream(events(), str)({}, None, send))
    event, *rest = b"".join(sent).decode().splitlines()
    assert "\u2028" in text and rest == ["", "data: [DONE]", ""]
    assert json.loads(event.removeprefix("data: ")) == {"text": text}


def test_bodies_count_as_they_arrive_and_as_they_are_parsed(start, folders):
    server = start(folders["embedder"], max_queued_bytes=100_000)
    body = json.dumps(TEXT).encode().rjust(70_001)
    waiting = server.send("/embed", body[:-1], {"Content-Length": str(len(body))})
    wait_until(lambda: server.metric("amx_queued_bytes") == 70_000)
    assert server.ask("/embed", body[-40_000:]).status == 429
    assert server.ask("/embed", TEXT).status == 200
    waiting.send(body[-1:])
    assert receive(waiting).status == 200

    # Each of these is small, and is parsed to much or has many results.
    for body in ({"inputs": [[]] * 2000}, {"inputs": ["a"] * 200}):
        reply = server.ask("/embed", body)
        assert reply.status == 413 and "max_queued_bytes" in reply.body["error"]
    assert server.metric("amx_queued_bytes") == 0


def test_a_reply_that_is_not_read_counts_until_it_is_dropped(start, exported, monkeypatch):
    text = "good " * 3_000_000  # More than the kernel's buffers take.
    server = start(exported("one_logit").folder, max_body_bytes=2 * len(text), max_tokens=16)
    body = {"query": "a", "texts": [text], "return_text": True}
    slow = server.send("/rerank", body).getresponse()
    assert server.metric("amx_queued_bytes") == int(slow.headers["Content-Length"])
    assert server.metric("amx_open_requests") == 1
    assert json.load(slow)[0]["text"] == text

    with closing(server.send("/rerank", body)) as connection:
        monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.5)
        wait_until(lambda: server.service.open_requests)
        wait_until(lambda: not server.service.open_requests)
        monkeypatch.undo()
        assert len(read_to_end(connection.sock)) < len(text)
    assert server.metric("amx_requests_total", status="499") == 1
    assert server.metric("amx_queued_bytes") == 0


def test_a_stream_that_is_not_read_counts_and_ends_at_the_limit(folders):
    app = amx.create_app(folders["generator"], threads=1, max_queued_bytes=20_000)
    body = {"prompt": "yes", "n": 8, "max_tokens": 16, "logprobs": 2, "seed": 1, "stream": True}
    service, sent = app.state.service, []
    (lane,) = service.reply_lanes.values()

    async def call():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            while lane.has_work:
                await asyncio.sleep(0.005)
            sent.append((service.queued_bytes, message.get("body")))

        scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}
        await app(scope, messages.get, send)

    asyncio.run(call())
    assert 15_000 < sent[0][0] <= 20_000
    assert b"max_queued_bytes" in sent[-1][1]
    assert service.queued_bytes == service.queued_tokens == 0


def read_to_end(connection):
    received = bytearray()
    with suppress(ConnectionResetError):
        while piece := connection.recv(1 << 20):
            received += piece
    return received


@pytest.mark.parametrize("sent", [b"", b"POST /embed HTTP/1.1\r\nHost: loc"])
def test_a_header_that_never_ends_is_closed(server, monkeypatch, sent):
    used = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    used.request("GET", "/health")
    used.getresponse().read()
    monkeypatch.setattr(limits, "CLIENT_SECONDS", 0.05)
    with closing(used), socket.create_connection(("127.0.0.1", server.port), PATIENCE) as new:
        for connection in (new, used.sock) if sent else (new,):
            connection.sendall(sent)
            assert not read_to_end(connection)


def test_an_endless_header_is_refused(server):
    assert server.ask("/health", headers={"Cookie": "a" * 60_000}).status == 200
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a"))
        assert b"header is larger" in read_to_end(connection)


def test_a_large_text_does_not_hold_others_up_at_the_tokenizer(start, folders, monkeypatch):
    server = start(folders["embedder"], max_tokens=16)
    gate = Gate(monkeypatch, server.service.models[0].task.encoder, "encode")
    large = server.send("/embed", {"inputs": "good " * 200_000})
    gate.wait_for_call()
    monkeypatch.undo()
    assert server.ask("/embed", {"inputs": ["good " * 300] * 2}).status == 200
    gate.let_go()
    assert receive(large).status == 200


def test_a_refused_request_leaves_no_garbage(start, folders):
    server = start(folders["embedder"], max_texts=1, max_queued_tokens=20)
    bodies = [{"inputs": ["a", "b"]}, {"inputs": "#" * 30}, {"inputs": 1.5}, b"{" * 2000]
    gc.collect()
    gc.disable()
    try:
        assert [server.ask("/embed", body).status for body in bodies] == [413, 413, 422, 422]
        wait_until(lambda: not server.service.open_requests)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, Request)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def test_the_causal_models_share_a_quarter_of_the_memory(folders, monkeypatch):
    monkeypatch.setattr(kv_cache, "memory_limit", lambda: 64 << 20)

    def capacities(names, **settings):
        app = amx.create_app([f"{it}={folders['embedder']}" for it in names], threads=1, **settings)
        return [each.model.cache.capacity for each in app.state.service.models]

    assert capacities("ab") == 2 * capacities("a", kv_cache_mb=8)


def test_all_the_weights_are_resident_from_the_start(tmp_path):
    """Else the embeddings come in word by word, and memory grows for hours."""
    checkpoint = make_checkpoint(tmp_path / "checkpoint", vocab_size=2**16)
    folder = amx.export_model(checkpoint, tmp_path / "a model")
    app = amx.create_app(folder, threads=1)
    (weights,) = (it for it in psutil.Process().memory_maps() if it.path.startswith(str(folder)))
    assert app.state.service and weights.rss == weights.size > 2**23


NEVER_ENDING = """
import sys, threading
from onnxruntime_ep_amx import cli
from onnxruntime_ep_amx.running.model import Model

def run(self, rows, *_):
    if len(rows) == int(sys.argv[1]):
        print("Running", file=sys.stderr, flush=True)
        threading.Event().wait()
    return [[0.0]]

Model.run = run
cli.log_to_standard_error()
cli.app(["serve", sys.argv[2], "--port", "0", "--shutdown-seconds", sys.argv[3]])
"""


@pytest.mark.parametrize("is_listening", [True, False])
def test_sigterm_ends_the_process_whatever_runs(folders, is_listening):
    """A run of one row is the warm-up, before the server listens."""
    rows, seconds = ("2", "0.5") if is_listening else ("1", str(2 * PATIENCE))
    command = [sys.executable, "-c", NEVER_ENDING, rows, folders["embedder"], seconds]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            if is_listening:
                server = Client(int(process.stderr.readline().rpartition(":")[2]))
                connection = server.send("/embed", {"inputs": ["a", "b"]})
            assert process.stderr.readline() == "Running\n"
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == int(is_listening)
            assert ("--shutdown-seconds" in process.stderr.read()) == is_listening
            assert not is_listening or not read_to_end(connection.sock)
        finally:
            process.kill()
