"""A reply that quotes its prompt, with and without guessing ahead.

Random weights quote nothing. So SmolLM2 writes the reply, and Qwen3-0.6B's shape is then made to
choose the same tokens: the guesses hit and miss as with a real model, at the larger one's cost.
"""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from bench.generation.models import CHAT, LanguageModels
from bench.harness.machine import THREADS, cpu_name, pin_to_cores
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from bench.inputs.models import FULL_SIZE
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.running.batching import LogitsRow
from onnxruntime_ep_amx.running.kv_cache import Keep
from onnxruntime_ep_amx.running.scores import Floats

REQUEST = (
    "Correct the spelling of this text:\n\n"
    "The night train leaves the coast at ten and reaches the capitol soon after dawn. Passengers "
    "who have booked a berth recieve a blanket, a bottle of water and a small breakfast. Bicycles "
    "travel in the last carriage, and must be registered a day before the journey."
)
NEW_TOKENS = 64


class Scripted(LanguageModel):
    """Runs the model, and then makes the script's next token the likeliest."""

    script: Sequence[int] = ()

    def next_token_logits(
        self, rows: Iterable[LogitsRow], keep: Keep = Keep.REPEATED
    ) -> Iterator[Floats]:
        rows = list(rows)
        for (ids, kept), logits in zip(rows, super().next_token_logits(rows, keep), strict=True):
            logits[range(kept), self.script[len(ids) + 1 - kept : len(ids) + 1]] = 1e9
            yield logits


def reply(engine: Engine, prompt: Sequence[int], new_tokens: int) -> tuple[list[int], float]:
    """The prompt with its reply, and the seconds from the first token to the last."""
    text = engine.add(prompt, Options(max_new_tokens=new_tokens))
    while not text.completion_tokens:
        engine.step()
    start = time.perf_counter()
    while not text.finish_reason:
        engine.step()
    return text.ids, time.perf_counter() - start


def replay(engine: Engine, script: list[int], prompt_tokens: int, _: None) -> float:
    ids, seconds = reply(engine, script[:prompt_tokens], len(script) - prompt_tokens)
    if ids != script:
        raise SystemExit("The reply has left its script.")
    return seconds / (len(script) - prompt_tokens - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()

    pin_to_cores()
    writer = LanguageModel(LanguageModels(CHAT).our_folder("bf16"), threads=THREADS)
    prompt = writer.prompt([{"role": "user", "content": REQUEST}]).ids
    script, _ = reply(Engine(writer), prompt, NEW_TOKENS)
    print(b"".join(map(writer.vocabulary.shown, script[len(prompt) :])).decode(errors="replace"))
    del writer

    rows = []
    for weights in args.weights:
        model = Scripted(LanguageModels(FULL_SIZE).our_folder(weights), threads=THREADS)
        model.script = script
        engines = {"plain": Engine(model, draft_tokens=0), "guessing": Engine(model)}
        turns = {name: partial(replay, x, script, len(prompt)) for name, x in engines.items()}
        plain, guessing = interleave(turns, lambda: None, rounds=args.rounds).values()
        gain = Ratio.of(plain.seconds, guessing.seconds)
        rows.append([weights, f"{1 / plain.median:.1f}", f"{1 / guessing.median:.1f}", str(gain)])
    print_table(
        f"Tokens a second, on {THREADS} threads of {cpu_name()}",
        ["Weights", "Without guessing", "With", "Ratio"],
        rows,
    )
