"""Time what the server lets its clients share, against a server that shares nothing.

python -m bench serve-sharing [--baseline PROGRAM]

One client sends a request at a time, each with a fresh text. A baseline is another installation's
ort-amx. It also exports the folders, so that an older one can open them.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path
from typing import Any

from bench.generation.models import CHAT, LanguageModels
from bench.harness import machine
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from bench.server.programs import Server, Setting
from onnxruntime_ep_amx.text.templates import QWEN3_RERANKER_TEMPLATE

Json = dict[str, Any]
Post = Callable[[str, Json], Json]

OURS, BASELINE, UNSHARED = "Ours", "Baseline", "Without a cache"
POLICY_TOKENS, INSTRUCTION_TOKENS, TEXT_TOKENS, REPLY_TOKENS = 700, 100, 12, 32
# Each is one token.
_WORDS = "time year people way day man thing life child world school state family group".split()  # noqa: SIM905
_random = random.Random(0)


def words(count: int) -> str:
    return " ".join(_random.choices(_WORDS, k=count))


@dataclass(frozen=True)
class Case:
    title: str
    path: str
    bodies: Iterator[Json]
    # Makes the timed request's body from the first, with a request that is not timed.
    prepare: Callable[[Post, Json], Json] = lambda _, body: body


def cases() -> list[Case]:
    def fresh(body: Callable[[str], Json]) -> Iterator[Json]:
        while True:
            yield body(words(TEXT_TOKENS))

    def chat(*messages: tuple[str, str]) -> Json:
        listed = [{"role": role, "content": content} for role, content in messages]
        return {"messages": listed, "max_tokens": 1, "temperature": 0}

    def after_first_turn(post: Post, body: Json) -> Json:
        reply = post(route, body | {"max_tokens": REPLY_TOKENS})["choices"][0]["message"]
        second = {"role": "user", "content": body["messages"][0]["content"][-60:]}
        return body | {"messages": [*body["messages"], reply, second]}

    route = "/models/chat/v1/chat/completions"
    system, instruction = words(POLICY_TOKENS), words(INSTRUCTION_TOKENS)
    policies = cycle([words(POLICY_TOKENS) for _ in range(3)])
    return [
        Case("A system prompt", route, fresh(lambda it: chat(("system", system), ("user", it)))),
        Case(
            "A chat's second turn",
            route,
            fresh(lambda it: chat(("user", f"{it} {words(INSTRUCTION_TOKENS)}"))),
            after_first_turn,
        ),
        Case(
            "A reranker's instruction",
            "/models/reranker/rerank",
            fresh(lambda it: {"instruction": instruction, "query": it, "texts": [it[::2]]}),
        ),
        Case(
            "Three policies in turn",
            "/models/guard/predict",
            fresh(lambda it: {"instruction": next(policies), "inputs": it}),
        ),
    ]


def served_models(exporter: Path) -> list[str]:
    models = LanguageModels(CHAT)
    labels = ["--label", "no=no", "--label", "yes=yes", "--template"]
    exports = {
        "chat": ["generate"],
        "reranker": ["rerank", *labels, QWEN3_RERANKER_TEMPLATE],
        "guard": ["classify", *labels, "{instruction}\nText: {text}\nAllowed:\n"],
    }
    for name, options in exports.items():
        export = [exporter, "export", models.checkpoint(), "--output", models.folder / name]
        subprocess.run([*map(str, export), "--max-tokens", "2048", "--task", *options], check=True)
    return [f"{name}={models.folder / name}" for name in exports]


def time_request(server: Server, case: Case, body: Json) -> float:
    with server.turn() as port, closing(HTTPConnection("127.0.0.1", port)) as connection:

        def post(path: str, body: Json) -> Json:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            if response.status != 200:
                raise SystemExit(f"{server.setting.title} answered {response.read()!r:.200}")
            return dict(json.load(response))

        connection.request("GET", "/health")  # Wakes the process.
        connection.getresponse().read()
        body = case.prepare(post, body)
        start = time.perf_counter()
        post(case.path, body)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, help="another installation's ort-amx")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    ours = Path(sys.executable).with_name("ort-amx")
    serve = ["serve", *served_models(arguments.baseline or ours), "--threads", machine.THREADS]
    commands = {OURS: [ours, *serve], UNSHARED: [ours, *serve, "--kv-cache-mb", 0]}
    if arguments.baseline:
        commands[BASELINE] = [arguments.baseline, *serve]
    machine.pin_to_cores()
    with ExitStack() as stack:
        servers = {
            title: stack.enter_context(closing(Server(Setting(title, "", command))))
            for title, command in commands.items()
        }
        for server in servers.values():
            server.wait_until_ready()
        rows = []
        for case in cases():
            turns = {title: partial(time_request, it, case) for title, it in servers.items()}
            warm = {title: turn for title, turn in turns.items() if title != UNSHARED}
            interleave(warm, partial(next, case.bodies), rounds=6)
            timings = interleave(
                turns,
                partial(next, case.bodies),
                rounds=arguments.rounds,
                # Without a cache it is so far behind that a few rounds tell.
                referee=lambda all: [
                    name for name, it in all.items() if name != UNSHARED or len(it.seconds) < 2
                ],
            )
            mine = timings.pop(OURS)
            leads = (str(Ratio.of(it.seconds, mine.seconds)) for it in timings.values())
            rows.append([case.title, f"{mine.median * 1e3:.0f}", *leads])
    header = ["Shared", "Ours, ms", *(f"Speed over: {title.lower()}" for title in timings)]
    print_table(f"SmolLM2-135M on {machine.THREADS} threads of {machine.cpu_name()}", header, rows)
