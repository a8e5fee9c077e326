"""How far 4-bit weights move SmolLM2's next-token distribution, in our format and the peers'.

Each engine reads the same paragraphs, and is compared after every token with transformers in fp32.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bench.generation.engines import Decoder, Genai, LlamaCpp, Ours
from bench.generation.models import CHAT, CHAT_MODEL, LanguageModels, weight_bytes
from bench.harness.machine import cpu_name
from bench.harness.processes import in_new_process
from bench.harness.tables import print_table
from bench.inputs.workloads import read_paragraphs
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running.scores import Floats

Entry = tuple[Callable[[Path], Decoder], Path]


def entries(models: LanguageModels) -> dict[str, Entry]:
    """llama.cpp in BF16 shows that its file is the same model."""

    def genai(*options: str) -> Entry:
        return Genai, models.genai_folder("int4", "shared_embeddings=true", *options)

    return {
        "Ours, int4": (Ours, models.our_folder("int4")),
        "llama.cpp, Q4_0": (LlamaCpp, models.gguf_folder("Q4_0")),
        "ONNX Runtime, 4-bit": genai(),
        "ONNX Runtime, 4-bit k_quant, 8-bit head": genai("algo_config=k_quant_last"),
        "Ours, int8": (Ours, models.our_folder("int8")),
        "llama.cpp, Q8_0": (LlamaCpp, models.gguf_folder("Q8_0")),
        "llama.cpp, BF16": (LlamaCpp, models.gguf_folder("BF16")),
    }


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def divergence(expected: Floats, logits: Floats) -> Floats:
    """KL(expected || logits) at each position, in nats."""
    reference = log_softmax(expected)
    return np.asarray((np.exp(reference) * (reference - log_softmax(logits))).sum(-1))


def measure(entry: Entry, rows: Sequence[list[int]], references: Sequence[Path]) -> Floats:
    """For each row: the sum of its divergences, and how often the likeliest token is the same."""
    load, folder = entry
    decoder, sums = load(folder), []
    for ids, reference in zip(rows, references, strict=True):
        expected, logits = np.load(reference), decoder.logits(ids)
        same = expected.argmax(-1) == logits.argmax(-1)
        sums.append((divergence(expected, logits).sum(), same.sum()))
    return np.array(sums, np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a JSON file in SQuAD's format")
    parser.add_argument("--paragraphs", type=int, default=8)
    args = parser.parse_args()

    models = LanguageModels(CHAT)
    tokenizer = Tokenizer.from_file(str(models.checkpoint() / "tokenizer.json"))
    rows = [tokenizer.encode(text).ids for text in read_paragraphs(args.texts, args.paragraphs)]
    references, tokens = models.logits(rows), sum(map(len, rows))

    contenders = entries(models)
    sums = {name: in_new_process(measure, x, rows, references) for name, x in contenders.items()}
    ours = next(iter(sums.values()))
    print_table(
        f"{CHAT_MODEL}, {tokens:,} tokens, {_native.selected_isa()} back end on {cpu_name()}",
        ["Engine", "MB", "KL divergence", "Same best token", "Paragraphs where our int4 is nearer"],
        (
            [
                name,
                f"{weight_bytes(contenders[name][1]) / 1e6:.1f}",
                f"{its[:, 0].sum() / tokens:.4f}",
                f"{its[:, 1].sum() / tokens:.1%}",
                "" if its is ours else f"{(ours[:, 0] < its[:, 0]).sum()} of {len(rows)}",
            ]
            for name, its in sums.items()
        ),
    )
