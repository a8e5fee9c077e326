"""Time the server, against the library itself and against other servers.

python -m bench serve --questions test.csv [--infinity PROGRAM] [--llama-cpp PROGRAM SOURCE]

The clients run on the server's own cores, for every server alike.
"""

import argparse
import itertools
import json
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bench.harness import machine
from bench.harness.processes import PausedProcess
from bench.harness.ratios import FEWEST_FOR_AN_INTERVAL, Ratio
from bench.harness.tables import print_table
from bench.harness.timing import Timing, interleave
from bench.inputs.models import ENCODERS, SHAPES, TITLES
from bench.inputs.workloads import read_questions
from bench.peers.race import TOLERANCE, relative_error
from bench.server import programs
from bench.server.clients import Load, closed_loop, open_loop
from bench.server.models import Embedders
from bench.server.programs import CLIENTS, OURS, Server, Setting
from bench.server.yardsticks import Batched, in_libllama, in_one_call, one_by_one
from onnxruntime_ep_amx.running.scores import unit_length

OVERLOAD = 5
PARTS = ["throughput", "alone", "curves", "overload"]

_LIBRARY = "Embedder.encode, in one call"
_LIBLLAMA = "llama.cpp's library, with no server"


class Trial(ExitStack):
    """One model in every server. Each part prints its table, and returns its figures."""

    def __init__(self, models: Embedders, questions: list[str], turn_seconds: float) -> None:
        super().__init__()
        self._models, self._folder = models, models.our_graph().parent
        self._checked, self._questions = questions[:CLIENTS], itertools.cycle(questions[CLIENTS:])
        self._turn_seconds = turn_seconds
        self._library = self.enter_context(PausedProcess("the library"))
        self._libraries: dict[str, Callable[[list[str]], Batched]] = {_LIBRARY: self._batched}
        self._servers: dict[str, Server] = {}
        self._rates: dict[Server, float] = {}
        self._batched(self._checked)
        self._capacity = 2 * CLIENTS / self._batched(self._fresh(2 * CLIENTS)).seconds

    def choose(self, settings: Sequence[Setting]) -> dict[str, Any]:
        """Starts every setting, checks its vectors, and keeps each program's fastest."""
        servers = [self.enter_context(closing(Server(setting))) for setting in settings]
        for server in servers:
            server.wait_until_ready()
        errors, rates, questions = {}, self._rates, self._fresh(CLIENTS)
        for server in servers:
            answers = self._load(server, self._checked, CLIENTS).answers
            answers.sort(key=lambda each: self._checked.index(each.question))
            errors[server] = self._error(server.setting.title, [each.vector for each in answers])
            rates[server] = self._load(server, questions, CLIENTS).rate
        for server in servers:
            rivals = (each for each in servers if each.setting.program == server.setting.program)
            if server is max(rivals, key=rates.__getitem__):
                self._servers[server.setting.title] = server
            else:
                server.close()
        rows = ([it.setting.title, f"{errors[it]:.2%}", f"{rates[it]:.1f}"] for it in servers)
        print_table("Every setting, briefly", ["Server", "Error", "Questions a second"], rows)
        return {it.setting.title: {"error": errors[it], "rate": rates[it]} for it in servers}

    def add_libllama(self, gguf: Path) -> None:
        process = self.enter_context(PausedProcess(_LIBLLAMA))
        self._libraries[_LIBLLAMA] = call = partial(process.call, in_libllama, gguf, CLIENTS)
        self._error(_LIBLLAMA, unit_length(call(self._checked).vectors))

    def throughput(self, rounds: int) -> dict[str, Any]:
        count, cpu = self._in_a_turn(CLIENTS), defaultdict(list)

        def turn(title: str, questions: list[str]) -> float:
            if server := self._servers.get(title):
                before, load = server.cpu_seconds(), self._load(server, questions, CLIENTS)
                seconds, cpu_seconds = load.seconds, server.cpu_seconds() - before
            else:
                _, seconds, cpu_seconds = self._libraries[title](questions)
            cpu[title].append(cpu_seconds)
            return seconds

        def who_plays_on(timings: Mapping[str, Timing]) -> list[str]:
            """A peer that is far behind has had its say."""
            ours = timings[OURS]
            most = (4 if len(ours.seconds) == 1 else 3) * ours.median
            return [name for name, it in timings.items() if it.median < most]

        turns = {title: partial(turn, title) for title in [*self._libraries, *self._servers]}
        timings = interleave(
            turns, partial(self._fresh, count), rounds=rounds, referee=who_plays_on
        )
        leads = {name: Ratio.of(it.seconds, timings[OURS].seconds) for name, it in timings.items()}
        costs = {name: Ratio.of(seconds, cpu[_LIBRARY]) for name, seconds in cpu.items()}
        print_table(
            f"{CLIENTS} clients, {rounds} rounds of {count} questions",
            ["", "Questions a second", "Ours over it", "CPU ms a text", "Over the library's"],
            (
                [
                    *(name, f"{count / timing.median:.1f}", str(leads[name])),
                    *(f"{median(cpu[name]) / count * 1e3:.1f}", str(costs[name])),
                ]
                for name, timing in timings.items()
            ),
        )
        self._capacity = count / timings[OURS].median
        seconds = {name: timing.seconds for name, timing in timings.items()}
        return {"questions": count, "seconds": seconds, "cpu_seconds": cpu}

    def alone(self, rounds: int) -> dict[str, Any]:
        """A question's time through the server, less the same question's in the library."""
        seconds: dict[str, list[float]] = {"library": [], "server": []}

        def ask(way: str, questions: Sequence[str]) -> float:
            if way == "library":
                taken = self._library.call(one_by_one, self._folder, questions)
            else:
                taken = [it.seconds for it in self._load(self._servers[OURS], questions, 1).answers]
            seconds[way] += taken[1:]  # The first wakes the threads, and connects.
            return sum(taken)

        # Short turns, as the machine drifts by more than the difference.
        ways = {way: partial(ask, way) for way in seconds}
        interleave(ways, partial(self._fresh, 5), rounds=rounds, seconds=8 * self._turn_seconds)
        added = np.subtract(seconds["server"], seconds["library"])
        figures = {way: median(taken) for way, taken in {**seconds, "added": list(added)}.items()}
        row = [f"{figure * 1e3:.2f}" for figure in figures.values()]
        header = ["Library, ms", "Server, ms", "Added, ms"]
        print_table(f"One client, the medians of {len(added)} questions", header, [row], names=0)
        return figures

    def curves(self, _rounds: int) -> dict[str, Any]:
        curves = defaultdict(list)
        for clients in (2**power for power in range(CLIENTS.bit_length())):
            questions = self._fresh(self._in_a_turn(clients))
            for title, server in self._servers.items():
                # A slower server gets fewer, but enough for every client to ask twice.
                count = max(int(self._rates[server] * self._turn_seconds), 2 * clients, 5)
                load = self._load(server, questions[:count], clients)
                latencies = {f"p{rank}": load.latency(rank) * 1e3 for rank in (50, 95)}
                curves[title].append({"clients": clients, "rate": load.rate, **latencies})
        rows = (
            [title, *(f"{figure:,.0f}" for figure in point.values())]
            for title, points in curves.items()
            for point in points
        )
        header = ["Server", "Clients", "Questions a second", "Median, ms", "95%, ms"]
        print_table("Latency against throughput", header, rows)
        return curves

    def overload(self, _rounds: int) -> dict[str, Any]:
        server, rate, memory = self._servers[OURS], OVERLOAD * self._capacity, []
        questions = self._fresh(int(rate * 10 * self._turn_seconds))
        with server.turn() as port:
            load = open_loop(port, questions, rate, lambda: memory.append(server.resident_bytes()))
        answered = [each for each in load.answers if each.status == 200]
        refused = [each.seconds for each in load.answers if each.status == 429]
        expected = self._batched([each.question for each in answered]).vectors
        right = sum(map(np.array_equal, (each.vector for each in answered), expected))
        figures = {
            "Sent a second": load.rate,
            "Right, bit for bit": right,
            "429": len(refused),
            "Other": len(questions) - right - len(refused),
            "Median 429, ms": median(refused or [0]) * 1e3,
        }
        row = [f"{figure:,.0f}" for figure in figures.values()]
        print_table(f"At {OVERLOAD} times its capacity", list(figures), [row], names=0)
        print(f"\nResident MB, each second: {', '.join(f'{it / 1e6:,.0f}' for it in memory)}")
        return figures | {"Resident bytes": memory}

    def _error(self, title: str, vectors: ArrayLike) -> float:
        error = relative_error(np.asarray(vectors), self._models.vectors(self._checked))
        if error is None or error > TOLERANCE["bf16"]:
            raise SystemExit(f"{title} has a relative error of {error}")
        return error

    def _in_a_turn(self, clients: int) -> int:
        """So many questions that the start and the end of a turn count for little."""
        return max(int(self._capacity * self._turn_seconds), 4 * clients, 5)

    def _fresh(self, count: int) -> list[str]:
        return list(itertools.islice(self._questions, count))

    def _batched(self, questions: Sequence[str]) -> Batched:
        return self._library.call(in_one_call, self._folder, questions)

    def _load(self, server: Server, questions: Sequence[str], clients: int) -> Load:
        with server.turn() as port:
            return closed_loop(port, questions, clients)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=Path, required=True, help="a CSV with a column text")
    parser.add_argument("--model", choices=[*ENCODERS, *SHAPES], default="bert-base")
    parser.add_argument("--infinity", type=Path, help="the program infinity_emb")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        nargs=2,
        metavar=("PROGRAM", "SOURCE"),
        help="llama-server, and the folder that holds convert_hf_to_gguf.py",
    )
    parser.add_argument("--libllama", action="store_true", help="time llama-cpp-python too")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=FEWEST_FOR_AN_INTERVAL)
    parser.add_argument("--turn-seconds", type=float, default=1, help="ours; peers take longer")
    parser.add_argument("--prepare", action="store_true", help="only make the models' files")
    parser.add_argument("--output", type=Path, help="a JSON file for every round's figures")
    arguments = parser.parse_args()
    if arguments.libllama and not arguments.llama_cpp:
        parser.error("--libllama needs --llama-cpp, for its converter")

    models = Embedders(arguments.model)
    questions = list(dict.fromkeys(read_questions(arguments.questions)))
    random.Random(0).shuffle(questions)  # A file that is sorted by topic shares many starts.
    models.vectors(questions[:CLIENTS])
    settings = [programs.ours(models)]
    if arguments.infinity:
        settings += programs.infinity(models, arguments.infinity)
    if arguments.llama_cpp:
        settings += programs.llama_cpp(models, *arguments.llama_cpp)
    if arguments.prepare:
        return

    machine.pin_to_cores()
    results: dict[str, Any] = {
        "title": TITLES.get(models.name, models.name),
        "machine": machine.setting(),
    }
    print(*results.values(), sep=", on ")
    with Trial(models, questions, arguments.turn_seconds) as trial:
        results["settings"] = trial.choose(settings)
        if arguments.libllama:
            trial.add_libllama(models.gguf(arguments.llama_cpp[1], programs.gguf_kind()))
        for part in arguments.parts:
            results[part] = getattr(trial, part)(arguments.rounds)
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1) + "\n")
