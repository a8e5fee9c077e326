"""What a schema costs a step, a record against llama.cpp's grammars, and many chats at once.

The model is SmolLM2-135M-Instruct, the prompts are fresh questions, and decoding is greedy. Every
engine has a process that is stopped between its turns. llama.cpp is given our token ids.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from bench.generation.generate import GGUF_KINDS
from bench.generation.llama_cpp_replies import LlamaCppReplies
from bench.generation.models import CHAT, LanguageModels
from bench.harness.machine import THREADS, pin_to_cores, setting
from bench.harness.processes import PausedProcess, in_new_process
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import Timing, interleave
from bench.inputs.workloads import read_questions
from bench.peers.engines import OURS
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.grammar import Grammar
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.generation.schemas import read_schema
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.tasks.generate import Generator

Chats = list[list[dict[str, str]]]

FIELDS = {
    "summary": {"type": "string", "maxLength": 60},
    "topic": {"enum": ["card", "transfer", "cash", "account", "other"]},
    "sentiment": {"enum": ["angry", "neutral", "pleased"]},
    "priority": {"enum": [1, 2, 3, 4, 5]},
    "needs_reply": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
EXTRACT = f"Describe the bank customer's message in JSON, with the keys {', '.join(FIELDS)}."


class Work(NamedTuple):
    title: str
    chats: int
    new_tokens: int
    schema: dict[str, Any] | None = None


RECORD = Work("A record of five fields", 1, 160, SCHEMA)
MANY = Work("32 chats of up to 32 new tokens", 32, 32)


class Result(NamedTuple):
    seconds: float
    texts: list[str]
    tokens: int


Replier = Callable[[Chats], Result]


def ours(folder: Path, work: Work, *, loops: bool = False) -> Replier:
    generator = Generator(folder, threads=THREADS)
    log.setLevel("ERROR")  # Most chats are cut.

    def reply(chats: Chats) -> Result:
        start = time.perf_counter()
        if loops:
            replies = [generator.generate(it, work.new_tokens, schema=work.schema) for it in chats]
        else:
            replies = generator.generate_many(chats, work.new_tokens, schema=work.schema)
        seconds = time.perf_counter() - start
        return Result(seconds, [*map(str, replies)], sum(it.completion_tokens for it in replies))

    return reply


def llama_cpp(gguf: Path, flash_attention: bool, folder: Path, work: Work) -> Replier:
    model, engine = LanguageModel(folder), LlamaCppReplies(gguf, flash_attention, work.chats)

    def reply(chats: Chats) -> Result:
        prompts, start = [model.prompt(chat).ids for chat in chats], time.perf_counter()
        replies = engine.replies(prompts, work.new_tokens, work.schema)
        seconds = time.perf_counter() - start
        texts = [b"".join(map(model.vocabulary.shown, it)) for it in replies]
        return Result(
            seconds, [it.decode(errors="replace") for it in texts], sum(map(len, replies))
        )

    return reply


def race(
    loaders: Mapping[str, Callable[[Path, Work], Replier]],
    folder: Path,
    work: Work,
    fresh: Callable[[Work], Chats],
    rounds: int,
) -> None:
    tokens: dict[str, list[int]] = {name: [] for name in loaders}

    def turn(process: PausedProcess, chats: Chats) -> float:
        result = process.call(_reply, chats)
        if work.schema and any([*json.loads(text)] != [*FIELDS] for text in result.texts):
            raise SystemExit(f"A reply of {process.title} is no record: {result.texts}")
        tokens[process.title].append(result.tokens)
        return result.seconds

    def referee(timings: Mapping[str, Timing]) -> list[str]:
        """A turn of seconds is steady, so one that is far behind plays no further."""
        return [name for name, it in timings.items() if it.median < 2 + 3 * timings[OURS].median]

    with ExitStack() as stack:
        turns, warm_up = {}, fresh(work)[:2]
        for name, load in loaders.items():
            process = stack.enter_context(PausedProcess(name))
            process.call(_load, partial(load, folder, work), warm_up)
            turns[name] = partial(turn, process)
        timings = interleave(turns, partial(fresh, work), rounds=rounds, referee=referee)
    rows = [
        [
            name,
            f"{mean(tokens[name]):,.0f}",
            f"{1000 * it.median:,.0f}",
            str(Ratio.of(it.seconds, timings[OURS].seconds)),
        ]
        for name, it in timings.items()
    ]
    print_table(work.title, ["Engine", "New tokens", "ms", "Over ours"], rows)


def step_seconds(folder: Path, chats: Chats) -> list[tuple[float, float]]:
    """For each chat, the mean step of one token, free and constrained. The replies take turns."""
    model, means = LanguageModel(folder, threads=THREADS), []
    no_end = dict.fromkeys(model.end_tokens, -100)
    for chat in chats:
        engines = [Engine(model, draft_tokens=0) for _ in range(2)]
        grammars, ids = (None, Grammar(model, read_schema(SCHEMA), None)), model.prompt(chat).ids
        replies = [
            engine.add(ids, Options(RECORD.new_tokens, logit_bias=no_end, grammar=grammar))
            for engine, grammar in zip(engines, grammars, strict=True)
        ]
        seconds: list[list[float]] = [[], []]
        while all(engines):
            for engine, reply, its in zip(engines, replies, seconds, strict=True):
                is_one_token, start = reply.unread == 1, time.perf_counter()
                engine.step()
                its += [time.perf_counter() - start] * is_one_token
        means.append((mean(seconds[0]), mean(seconds[1])))
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parts = ["step", "record", "many"]
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--weights", choices=list(GGUF_KINDS), default="bf16")
    parser.add_argument("--rounds", type=int, default=6, help="of many chats; records get 3 times")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    args = parser.parse_args()

    models = LanguageModels(CHAT)
    folder = models.our_folder(args.weights)
    loaders: dict[str, Callable[[Path, Work], Replier]] = {OURS: ours}
    for kind in GGUF_KINDS[args.weights] if args.peers else ():
        gguf = models.gguf_with_tokenizer(kind)
        loaders[f"llama.cpp {kind}"] = partial(llama_cpp, gguf, False)
        loaders[f"llama.cpp {kind}, flash attention"] = partial(llama_cpp, gguf, True)
    questions = read_questions(args.questions)
    random.Random(0).shuffle(questions)

    def fresh(work: Work) -> Chats:
        system = [{"role": "system", "content": EXTRACT}] * bool(work.schema)
        return [[*system, {"role": "user", "content": questions.pop()}] for _ in range(work.chats)]

    pin_to_cores()
    print(setting())
    if "step" in args.parts:
        chats = fresh(RECORD._replace(chats=3 * args.rounds + 1))
        free, bound = zip(*in_new_process(step_seconds, folder, chats)[1:], strict=True)
        row = [f"{1000 * mean(free):.2f}", f"{1000 * mean(bound):.2f}", str(Ratio.of(bound, free))]
        print_table("A step", ["Free, ms", "Constrained, ms", "Ratio"], [row], 0)
    if "record" in args.parts:
        race(loaders, folder, RECORD, fresh, 3 * args.rounds)
    if "many" in args.parts:
        loop = {"A loop over generate": partial(ours, loops=True)}
        race(loaders | loop, folder, MANY, fresh, args.rounds)


# The child's side.

_replier: Replier


def _load(load: Callable[[], Replier], warm_up: Chats) -> None:
    global _replier
    _replier = load()
    _replier(warm_up)


def _reply(chats: Chats) -> Result:
    return _replier(chats)
