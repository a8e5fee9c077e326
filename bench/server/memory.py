"""The server's memory: what one text of 4 MB adds, and whether it is flat under overload.

python -m bench serve-memory large MODEL...
python -m bench serve-memory flat EMBEDDER --questions test.csv

A model is written as for `ort-amx serve`.
"""

import argparse
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import orjson

from bench.harness.tables import print_table
from bench.inputs.workloads import read_questions
from bench.server.clients import closed_loop, flood
from bench.server.programs import CLIENTS, Server, ours_of

OVERLOAD = 5
LARGE_BYTES = 4_000_000
# Some have far more tokens than a model takes, and others far fewer.
ALPHABETS = {
    "Words": ["the ", "weather ", "was ", "fine, ", "in ", "Warsaw. "],
    "Chinese": list("的一是不了人我在有他这为之大来以个中上们"),
    "Letters": list("acgt"),
    "One letter": ["a"],
    "Spaces": [" "],
    "Emoji": list("😀🙂🚀"),
}


def text_of(alphabet: Sequence[str], size: int) -> str:
    count = size * len(alphabet) // len("".join(alphabet).encode())
    return "".join(random.Random(0).choices(alphabet, k=count))


def requests(kind: str, text: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A title, a route and a body for each way in which a model of this kind gets a long text."""
    half = text[: len(text) // 2]
    if kind == "embedding":
        yield "/embed", "/embed", {"inputs": text}
        yield "/embed, left", "/embed", {"inputs": text, "truncation_direction": "left"}
    elif kind == "reranker":
        yield "/rerank, both long", "/rerank", {"query": half, "texts": [half]}
        yield "/rerank, 64 texts", "/rerank", {"query": text, "texts": ["Yes."] * 64}
    elif kind == "generate":
        messages = [{"role": "user", "content": text}]
        yield "Chat", "/v1/chat/completions", {"messages": messages, "max_tokens": 1}
    else:
        yield "/", "/", {"inputs": text}
    yield "/tokenize", "/tokenize", {"inputs": text}


def large(model: str, alphabets: Sequence[str]) -> list[int]:
    """Each case has a new server, as one that has grown before would hide the next's growth."""
    with _running(model) as (_, port):
        (kind,) = orjson.loads(_ask(port, "/info")[1])["model_type"]
    rows, all_added = [], []
    for name in alphabets:
        for title, path, body in requests(kind, text_of(ALPHABETS[name], LARGE_BYTES)):
            with _running(model) as (server, port):
                server.forget_peak()
                before, cpu_before = server.resident_bytes(), server.cpu_seconds()
                status, _ = _ask(port, path, body)
                all_added.append(added := server.status_bytes("VmHWM") - before)
                seconds = server.cpu_seconds() - cpu_before
            rows.append([name, title, str(status), f"{added / 1e6:,.0f}", f"{seconds:.2f}"])
    header = ["Text", "Request", "Status", "MB added", "CPU seconds"]
    print_table(f"{LARGE_BYTES:,} bytes to {model}", header, rows, names=2)
    return all_added


def flat(model: str, questions: Sequence[str], seconds: float) -> list[tuple[int, int]]:
    """The process's own bytes and those of mapped files, for each second."""
    samples: list[tuple[int, int]] = []
    sockets: list[int] = []  # The clients open more whenever the server keeps them waiting.
    with _running(model) as (server, port):
        rate = OVERLOAD * closed_loop(port, questions[: 32 * CLIENTS], CLIENTS).rate

        def sample() -> None:
            samples.append((server.status_bytes("RssAnon"), server.status_bytes("RssFile")))
            sockets.append(server.open_files())

        # Numbered, so that no cache has seen them.
        fresh = (f"{each} {number}" for number, each in enumerate(itertools.cycle(questions)))
        statuses = flood(port, fresh, rate, seconds, sample)
    step = max(len(samples) // 10, 1)
    rows = []
    for first in range(0, len(samples), step):
        own, mapped = zip(*samples[first : first + step], strict=True)
        figures = (f"{each / 1e6:,.1f}" for each in (min(own), max(own), max(mapped)))
        rows.append([str(first + len(own)), *figures, f"{max(sockets[first : first + step]):,}"])
    header = ["To second", "Own MB, least", "Own MB, most", "Mapped MB", "Connections"]
    print_table(f"{rate:,.0f} questions a second to {model}", header, rows, names=0)
    print("\nStatuses:", ", ".join(f"{count:,} of {it}" for it, count in sorted(statuses.items())))
    return samples


@contextmanager
def _running(model: str) -> Iterator[tuple[Server, int]]:
    with closing(Server(ours_of(model))) as server:
        server.wait_until_ready()
        with server.turn() as port:
            yield server, port


def _ask(port: int, path: str, body: object = None) -> tuple[int, bytes]:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, orjson.dumps(body) if body else None)
        response = connection.getresponse()
        return response.status, response.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    of_large, of_flat = parts.add_parser("large"), parts.add_parser("flat")
    of_large.add_argument("models", nargs="+")
    of_large.add_argument("--texts", nargs="+", choices=ALPHABETS, default=list(ALPHABETS))
    of_flat.add_argument("model")
    of_flat.add_argument("--questions", type=Path, required=True, help="a CSV with a column text")
    of_flat.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    if arguments.part == "flat":
        flat(arguments.model, read_questions(arguments.questions), arguments.seconds)
    else:
        for model in arguments.models:
            large(model, arguments.texts)
