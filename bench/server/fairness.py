"""Time short requests beside a client that sends the longest texts without pause.

python -m bench serve-fairness [--cases ...] [--seconds 60]

The short client sends one question at a time, at random moments. Both run on the server's cores.
"""

import argparse
import asyncio
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop

from bench.generation.models import LanguageModels
from bench.harness import machine
from bench.harness.tables import print_table
from bench.inputs.models import FULL_SIZE, Models
from bench.server.models import Embedders
from bench.server.programs import OURS, Server, Setting

Json = dict[str, Any]

SHORT_TOKENS, REPLY_TOKENS = 12, 4
_MOST_PAUSE_SECONDS = 0.2
_random = random.Random(0)


def embedding(tokens: int) -> Json:
    words = ["time", "year", "people", "way", "day", "man", "thing", "life", "child", "world"]
    return {"input": " ".join(_random.choices(words, k=tokens))}


def completion(tokens: int, replies: int = 1, length: int = REPLY_TOKENS) -> Json:
    prompt = " ".join(f"w{id}" for id in _random.choices(range(2, 1000), k=tokens))
    return {"prompt": prompt, "n": replies, "max_tokens": length}


class Case(NamedTuple):
    models: Models
    path: str
    short: Callable[[int], Json]
    long: Callable[[int], Json]  # From the most tokens that the model takes.
    flags: tuple[str, ...] = ()


_WRITER, _COMPLETIONS = LanguageModels(FULL_SIZE), "/v1/completions"
CASES = {
    # Qwen3-Embedding's length. The tokenizer that stands in for its own declares less.
    "qwen3-embed": Case(
        Embedders(FULL_SIZE), "/v1/embeddings", embedding, embedding, ("--max-tokens", "32768")
    ),
    "modernbert": Case(Embedders("modernbert-base"), "/v1/embeddings", embedding, embedding),
    "qwen3-prompt": Case(_WRITER, _COMPLETIONS, completion, lambda most: completion(most - 64)),
    "qwen3-16-replies": Case(_WRITER, _COMPLETIONS, completion, lambda _: completion(12, 16, 256)),
}


async def measure(port: int, case: Case, seconds: float, most_tokens: int | None) -> list[str]:
    forever = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=forever) as session:

        async def ask(body: Json) -> float:
            start = time.perf_counter()
            async with session.post(case.path, json=body) as response:
                reply = await response.read()
            if response.status != 200:
                raise RuntimeError(f"The server answered {response.status}: {reply[:200]!r}")
            return time.perf_counter() - start

        async def ask_short(seconds: float) -> list[float]:
            latencies, deadline = list[float](), time.perf_counter() + seconds
            while time.perf_counter() < deadline:
                await asyncio.sleep(_random.uniform(0, _MOST_PAUSE_SECONDS))
                latencies.append(await ask(case.short(SHORT_TOKENS)))
            return latencies

        async def ask_long(tokens: int) -> None:
            while True:
                await ask(case.long(tokens))

        async with session.get("/info") as response:
            longest = most_tokens or (await response.json())["max_input_length"]
        alone = await ask_short(seconds / 20)
        async with asyncio.TaskGroup() as clients:
            long_client = clients.create_task(ask_long(longest))
            beside = await ask_short(seconds)
            long_client.cancel()
    figures = [np.median(alone), *np.percentile(beside, [50, 99, 100])]
    return [f"{longest:,}", str(len(beside)), *(f"{each * 1e3:,.0f}" for each in figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tokens", type=int, help="of a long text; by default the model's most")
    parser.add_argument("--prepare", action="store_true", help="only make the models' files")
    arguments = parser.parse_args()
    folders = {name: CASES[name].models.our_graph().parent for name in arguments.cases}
    if arguments.prepare:
        return
    machine.pin_to_cores()
    program, rows = Path(sys.executable).with_name("ort-amx"), []
    for name, folder in folders.items():
        command = [program, "serve", folder, "--threads", machine.THREADS, *CASES[name].flags]
        with closing(Server(Setting(OURS, "", command))) as server:
            server.wait_until_ready()
            with server.turn() as port:
                row = uvloop.run(measure(port, CASES[name], arguments.seconds, arguments.tokens))
        rows.append([name, *row])
    header = ["Case", "Longest text", "Requests", "Alone, ms", "Median", "99%", "Worst"]
    print_table(f"{machine.THREADS} threads of {machine.cpu_name()}", header, rows)
