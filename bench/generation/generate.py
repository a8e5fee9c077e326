"""Generation against llama.cpp and onnxruntime-genai, and against the memory's bandwidth.

Each size of weights is a race of its own, in which every engine has a process that is stopped
between its turns. First, each engine's logits are checked against transformers in fp32.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.generation.bandwidth import Bandwidth
from bench.generation.engines import Decoder, Genai, LlamaCpp, Ours, Prompts, Step
from bench.generation.models import LanguageModels, weight_bytes
from bench.harness.machine import pin_to_cores, setting
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import Timing, interleave, time_turn
from bench.inputs.models import FULL_SIZE, SHAPES
from bench.peers.engines import OURS
from bench.peers.race import TOLERANCE, Contender, relative_error, who_plays_on
from onnxruntime_ep_amx.messages import log
from onnxruntime_ep_amx.running.scores import Floats

# For each of our formats, the peers' of like size. onnxruntime-genai's fp16 fails on a CPU.
GGUF_KINDS = {"bf16": ["BF16", "F16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
GENAI_PRECISIONS = {"int8", "int4"}
CHECKED_IDS = list(range(2, 34))
FIRST_TOKEN_PROMPT = 512
STEPS_IN_A_TURN = 5
MEMORY = "Memory"


class Entry(NamedTuple):
    load: Callable[[Path], Decoder]
    folder: Path


class Load(NamedTuple):
    """The context is that of the middle round."""

    streams: int
    context: int


SHORT, LONG, EIGHT = LOADS = Load(1, 128), Load(1, 2048), Load(8, 128)
PROMPT = Load(1, FIRST_TOKEN_PROMPT)


def entries(models: LanguageModels, weights: str, peers: bool) -> dict[str, Entry]:
    found = {OURS: Entry(Ours, models.our_folder(weights))}
    if peers:
        for kind in GGUF_KINDS[weights]:
            folder = models.gguf_folder(kind)
            found[f"llama.cpp {kind}"] = Entry(partial(LlamaCpp, flash_attention=False), folder)
            found[f"llama.cpp {kind}, flash attention"] = Entry(LlamaCpp, folder)
    if peers and weights in GENAI_PRECISIONS:
        folder = models.genai_folder(weights, "prune_lm_head=true")
        found[f"onnxruntime-genai {weights}"] = Entry(Genai, folder)
    return found


@contextmanager
def checked_processes(
    entries: Mapping[str, Entry], expected: Floats, tolerance: float
) -> Iterator[dict[str, PausedProcess]]:
    """Of the engines whose logits after CHECKED_IDS are right. We must be."""
    with ExitStack() as stack:
        processes = {}
        for name, entry in entries.items():
            process = stack.enter_context(PausedProcess(name))
            error = relative_error(process.call(_load, entry), expected)
            log.info(f"{name}: {weight_bytes(entry.folder) / 1e6:,.0f} MB, error {error:.2%}")
            if error is not None and error <= tolerance:
                processes[name] = process
            elif name == OURS:
                raise SystemExit("Our logits disagree with transformers', so nothing is timed.")
            else:
                log.warning(f"{name} disagrees with transformers, and is left out.")
        yield processes


class Race:
    def __init__(self, models: LanguageModels, rounds: int) -> None:
        self._config, self._rounds = SHAPES[models.name], rounds
        self._random = np.random.default_rng(0)
        self._bandwidth = Bandwidth()

    def decode(self, processes: Mapping[str, PausedProcess], title: str, weights: int) -> None:
        """`weights` is our model's size in bytes."""
        steps = self._rounds * STEPS_IN_A_TURN
        turns: dict[object, Callable[[None], float]] = {MEMORY: lambda _: self._bandwidth.time()}
        for load in LOADS:
            prompts = self._prompts(load.streams, load.context - steps // 2)
            for name in [OURS] if load == EIGHT else processes:
                begin(processes[name], load, prompts, steps + 2)
                turns[name, load] = partial(turn, processes[name], load)
        timings = interleave(turns, lambda: None, rounds=self._rounds)

        def rate(name: str, load: Load) -> str:
            timing = timings.get((name, load))
            return f"{load.streams / timing.median:.1f}" if timing else ""

        def lead(load: Load) -> str:
            ours = timings[OURS, load].seconds
            peers = [timings[name, load].seconds for name in processes if name != OURS]
            ratios = [Ratio.of(theirs, ours) for theirs in peers]
            return str(min(ratios, key=lambda ratio: ratio.median, default=""))

        def share(load: Load) -> str:
            read = weights + load.streams * load.context * self._cache_bytes_of_a_token()
            floor = [read * seconds for seconds in timings[MEMORY].seconds]
            return f"{Ratio.of(floor, timings[OURS, load].seconds).median:.0%}"

        one_by_one = [EIGHT.streams * seconds for seconds in timings[OURS, SHORT].seconds]
        gain = Ratio.of(one_by_one, timings[OURS, EIGHT].seconds)
        print_table(
            f"{title}: tokens a second, where memory gave {1e-9 / timings[MEMORY].median:.1f} GB/s",
            ["Engine", *(f"{load.streams} x {load.context:,} tokens" for load in LOADS)],
            [
                *([name, *(rate(name, load) for load in LOADS)] for name in processes),
                ["Ours over the fastest peer", lead(SHORT), lead(LONG), ""],
                ["Our reads, of the bandwidth", *map(share, LOADS)],
                ["Ours over one stream", "", "", str(gain)],
            ],
        )

    def first_token(self, processes: Mapping[str, PausedProcess]) -> None:
        first = partial(begin, new_tokens=1)
        timings: Mapping[Contender, Timing] = interleave(
            {Contender(name): partial(first, each, PROMPT) for name, each in processes.items()},
            lambda: self._prompts(1, FIRST_TOKEN_PROMPT),
            rounds=min(self._rounds, 6),
            referee=who_plays_on,
        )
        ours = timings[Contender(OURS)].seconds
        print_table(
            f"The first token after a prompt of {FIRST_TOKEN_PROMPT}",
            ["Engine", "ms", "Over ours"],
            (
                [name, f"{timing.median * 1e3:,.0f}", str(Ratio.of(timing.seconds, ours))]
                for (name, _), timing in timings.items()
            ),
        )

    def _prompts(self, count: int, length: int) -> Prompts:
        return list(self._random.integers(2, self._config["vocab_size"], (count, length)).tolist())

    def _cache_bytes_of_a_token(self) -> int:
        """Keys and values, at the 2 bytes of each that a step must read at least."""
        config = self._config
        heads = config["num_hidden_layers"] * config["num_key_value_heads"]
        return int(2 * heads * config["head_dim"] * 2)


def begin(process: PausedProcess, load: Load, prompts: Prompts, new_tokens: int) -> float:
    """Reads the prompts, after which each turn decodes. Returns the seconds that it took."""
    return process.call(_begin, load, prompts, new_tokens)


def turn(process: PausedProcess, load: Load, _: None) -> float:
    return process.call(_time_steps, load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=list(GGUF_KINDS), default=list(GGUF_KINDS))
    parser.add_argument("--model", choices=list(SHAPES), default=FULL_SIZE)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--prepare", action="store_true", help="only make the engines' files")
    args = parser.parse_args()

    models = LanguageModels(args.model)
    races = {weights: entries(models, weights, args.peers) for weights in args.weights}
    expected = np.load(models.logits([CHECKED_IDS])[0])[-1]
    race = Race(models, args.rounds)
    if args.prepare:
        return
    pin_to_cores()
    print(setting())
    for weights, its_entries in races.items():
        with checked_processes(its_entries, expected, TOLERANCE[weights]) as processes:
            race.decode(processes, weights, weight_bytes(its_entries[OURS].folder))
            if weights == "bf16":
                race.first_token(processes)


# The child's side.

_decoder: Decoder
_steps: dict[Load, Step] = {}


def _load(entry: Entry) -> Floats:
    global _decoder
    _decoder = entry.load(entry.folder)
    return np.asarray(_decoder.logits(CHECKED_IDS)[-1])


def _begin(load: Load, prompts: Prompts, new_tokens: int) -> float:
    _steps[load] = _decoder.begin(prompts, new_tokens)
    start = time.perf_counter()
    _steps[load]()
    return time.perf_counter() - start


def _time_steps(load: Load) -> float:
    return time_turn(lambda _: _steps[load](), range(STEPS_IN_A_TURN))
