"""Clients that send one question at a time to OpenAI's route, on loopback alone."""

import asyncio
import time
from base64 import b64decode
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple

import aiohttp
import numpy as np
import orjson
import uvloop
from numpy.typing import NDArray

MODEL_NAME = "embedder"


class Answer(NamedTuple):
    question: str
    status: int
    body: bytes  # Parsed only later, as the clients share the server's cores.
    seconds: float

    @property
    def vector(self) -> NDArray[np.float32]:
        embedding = orjson.loads(self.body)["data"][0]["embedding"]
        return np.frombuffer(b64decode(embedding), "<f4")


class Load(NamedTuple):
    answers: list[Answer]
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.answers) / self.seconds

    def latency(self, percentile: float) -> float:
        return float(np.percentile([each.seconds for each in self.answers], percentile))


def closed_loop(port: int, questions: Sequence[str], clients: int) -> Load:
    """Each client sends its next question when it has the answer to its last."""
    answers: list[Answer] = []

    async def client(session: aiohttp.ClientSession, remaining: Iterator[str]) -> None:
        for question in remaining:
            answers.append(await _ask(session, question))

    async def run() -> float:
        async with _session(port) as session:
            start, remaining = time.perf_counter(), iter(questions)
            await asyncio.gather(*(client(session, remaining) for _ in range(clients)))
            return time.perf_counter() - start

    seconds = uvloop.run(run())
    if failed := next((each for each in answers if each.status != 200), None):
        raise SystemExit(f"A server answered {failed.status}: {failed.body[:200]!r}")
    return Load(answers, seconds)


def open_loop(
    port: int, questions: Sequence[str], rate: float, each_second: Callable[[], object]
) -> Load:
    """Sends `rate` questions a second, answered or not. Its seconds are those of the sending."""

    async def run() -> Load:
        async with _session(port) as session:
            start, asked = time.perf_counter(), []
            async for index in _ticks(len(questions), rate, each_second):
                asked.append(asyncio.create_task(_ask(session, questions[index])))
            seconds = time.perf_counter() - start
            return Load(await asyncio.gather(*asked), seconds)

    return uvloop.run(run())


def flood(
    port: int,
    questions: Iterator[str],
    rate: float,
    seconds: float,
    each_second: Callable[[], object],
) -> Counter[int]:
    """As `open_loop`, for so long that only the statuses can be kept."""
    statuses: Counter[int] = Counter()

    async def ask(session: aiohttp.ClientSession) -> None:
        answer = await _ask(session, next(questions))
        statuses[answer.status] += 1

    async def run() -> None:
        async with _session(port) as session, asyncio.TaskGroup() as asked:
            async for _ in _ticks(int(rate * seconds), rate, each_second):
                asked.create_task(ask(session))

    uvloop.run(run())
    return statuses


async def _ticks(count: int, rate: float, each_second: Callable[[], object]) -> AsyncIterator[int]:
    start = time.perf_counter()
    for index in range(count):
        await asyncio.sleep(start + index / rate - time.perf_counter())
        yield index
        if int((index + 1) / rate) > int(index / rate):
            each_second()


def _session(port: int) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        f"http://127.0.0.1:{port}",
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
    )


async def _ask(session: aiohttp.ClientSession, question: str) -> Answer:
    body = orjson.dumps({"model": MODEL_NAME, "input": question, "encoding_format": "base64"})
    start = time.perf_counter()
    async with session.post("/v1/embeddings", data=body) as response:
        reply = await response.read()
    return Answer(question, response.status, reply, time.perf_counter() - start)
