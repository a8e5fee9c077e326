"""LFM2 and Qwen3.5 against the peers that run them: a prompt of 512 tokens, and decoding after it.

Each size of weights is a race of its own. First, each engine's logits are checked against
transformers in fp32.
"""

import argparse
from collections.abc import Mapping
from functools import partial

import numpy as np

from bench.generation import generate
from bench.generation.bandwidth import Bandwidth
from bench.generation.engines import Genai, OpenVinoPrompts, Transformers
from bench.generation.generate import CHECKED_IDS, MEMORY, PROMPT, Entry
from bench.generation.hybrid_models import HYBRIDS, HybridModels
from bench.generation.models import weight_bytes
from bench.harness.machine import pin_to_cores, setting
from bench.harness.processes import PausedProcess
from bench.harness.ratios import Ratio
from bench.harness.tables import print_table
from bench.harness.timing import interleave
from bench.peers.engines import OURS
from bench.peers.race import TOLERANCE, Contender, who_plays_on

OPENVINO = "OpenVINO"


def entries(models: HybridModels, weights: str, without: list[str]) -> dict[str, Entry]:
    found = generate.entries(models, weights, peers=True)
    if weights == "bf16":
        folder = models.genai_folder("fp32", "prune_lm_head=true")
        found["onnxruntime-genai fp32"] = Entry(Genai, folder)
        found["PyTorch"] = Entry(Transformers, models.checkpoint())
    # A trace of transformers' delta rule holds for one length only.
    if weights == "bf16" and models.name.startswith("lfm2"):
        found[OPENVINO] = Entry(OpenVinoPrompts, models.openvino_folder())
    return {name: entry for name, entry in found.items() if not any(x in name for x in without)}


def race(
    processes: Mapping[str, PausedProcess], title: str, vocab_size: int, size: int, rounds: int
) -> None:
    """`size` is that of our weights, in bytes."""
    random, bandwidth = np.random.default_rng(0), Bandwidth()
    new_tokens = rounds * generate.STEPS_IN_A_TURN + 2
    prefills = interleave(
        {
            Contender(name): partial(generate.begin, process, PROMPT, new_tokens=new_tokens)
            for name, process in processes.items()
        },
        lambda: random.integers(2, vocab_size, (1, PROMPT.context)).tolist(),
        rounds=rounds,
        referee=who_plays_on,
    )
    decoders = (name for name in processes if name != OPENVINO)
    turns = {name: partial(generate.turn, processes[name], PROMPT) for name in decoders}
    steps = interleave(
        {**turns, MEMORY: lambda _: size * bandwidth.time()}, lambda: None, rounds=rounds
    )

    def row(name: str) -> list[str]:
        prefill, step = prefills[Contender(name)], steps.get(name)
        return [
            name,
            f"{prefill.median * 1e3:,.0f}",
            str(Ratio.of(prefill.seconds, prefills[Contender(OURS)].seconds)),
            f"{1 / step.median:.1f}" if step else "",
            str(Ratio.of(step.seconds, steps[OURS].seconds)) if step else "",
        ]

    share = Ratio.of(steps[MEMORY].seconds, steps[OURS].seconds).median
    print_table(
        f"{title}, whose weights we decode at {share:.0%} of the memory's bandwidth",
        ["Engine", "Prompt, ms", "Our lead", "Tokens a second", "Our lead"],
        map(row, processes),
    )


def main() -> None:
    formats = list(generate.GGUF_KINDS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(HYBRIDS), default=list(HYBRIDS))
    parser.add_argument("--weights", nargs="+", choices=formats, default=formats)
    parser.add_argument("--without", nargs="+", default=[], help="peers, by a part of their names")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--prepare", action="store_true", help="only make the engines' files")
    args = parser.parse_args()

    races = [
        (models, weights, entries(models, weights, args.without), models.logits([CHECKED_IDS])[0])
        for models in map(HybridModels, args.models)
        for weights in args.weights
    ]
    if args.prepare:
        return
    pin_to_cores()
    print(setting())
    for models, weights, its_entries, logits in races:
        expected, size = np.load(logits)[-1], weight_bytes(its_entries[OURS].folder)
        with generate.checked_processes(its_entries, expected, TOLERANCE[weights]) as processes:
            race(processes, f"{models.name} in {weights}", len(expected), size, args.rounds)
