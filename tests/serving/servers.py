"""Applications on a loopback port, and a way to hold their batches back."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from onnxruntime_ep_amx.serving.listening import Server

PATIENCE = 300  # Seconds. Only a failing test waits so long.


class Reply(NamedTuple):
    status: int
    headers: dict
    body: object


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None):
        """Gives the connection, whose reply has not been read."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        return receive(self.send(path, body, headers))

    def post(self, path, **body):
        reply = self.ask(path, body)
        assert reply.status == 200, reply.body
        return reply.body

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").body.decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def receive(connection):
    response = connection.getresponse()
    body = response.read()
    connection.close()
    is_json = response.headers["content-type"] == "application/json"
    return Reply(response.status, response.headers, json.loads(body) if is_json else body)


@contextmanager
def listening(app):
    with socket.create_server(("127.0.0.1", 0)) as bound, ThreadPoolExecutor(1) as thread:
        server = Server(app)
        running = thread.submit(server.run, [bound])
        try:
            yield Client(bound.getsockname()[1])
        finally:
            server.should_exit = True
            running.result()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Gate:
    """Stands in for `owner.method`: notes each call's arguments, and holds it until let go."""

    def __init__(self, monkeypatch, owner, method):
        self.calls = []
        self._passes = threading.Semaphore(0)
        original = getattr(owner, method)

        def held(*arguments):
            self.calls.append(arguments)
            assert self._passes.acquire(timeout=PATIENCE)
            return original(*arguments)

        monkeypatch.setattr(owner, method, held)

    def wait_for_call(self, count=1):
        wait_until(lambda: len(self.calls) >= count)

    def let_go(self, calls=10_000):
        self._passes.release(calls)
