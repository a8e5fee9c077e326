"""Trains a classification head on BANKING77 over a frozen SmolLM2, and saves the checkpoint.

    python examples/banking77.py train.csv build/banking77 --per-intent 50

The data is by Casanueva, Temčinas, Gerz, Henderson and Vulić (PolyAI, 2020), under CC BY 4.0:
github.com/PolyAI-LDN/task-specific-datasets. This script needs the extra [verify].
"""

import argparse
import csv
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
import transformers

import onnxruntime_ep_amx as amx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "A bank's customer asks: {text} Topic:"
WEIGHT_DECAY = 1e-3


def read_examples(path: Path, per_intent: int | None) -> dict[str, list[str]]:
    examples = defaultdict(list)
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            examples[row["category"]].append(row["text"])
    generator = random.Random(0)
    for texts in examples.values():
        generator.shuffle(texts)
    return {intent: texts[:per_intent] for intent, texts in sorted(examples.items())}


def hidden_states(texts: list[str], gain: torch.Tensor) -> torch.Tensor:
    """What the head will be given, computed by the body exported as an embedder."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = amx.export_model(MODEL, Path(scratch, "body"), task="embed", template=TEMPLATE)
        directions = torch.from_numpy(amx.Embedder(folder).encode(texts))
    # An embedding has unit length. The final norm gives the true one: state / gain has an RMS of 1.
    return directions / (directions / gain).square().mean(1, keepdim=True).sqrt()


def train_head(states: torch.Tensor, targets: torch.Tensor, labels: int) -> torch.Tensor:
    """Multinomial logistic regression with no bias, which a `score` head lacks."""
    spread = states.std(0)
    features = states / spread
    weights = torch.zeros(labels, states.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(features @ weights.T, targets)
        value = value + WEIGHT_DECAY * weights.square().sum()
        value.backward()  # type: ignore[no-untyped-call]
        return value.detach()

    optimizer.step(loss)  # type: ignore[no-untyped-call]
    return weights.detach() / spread


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a head on BANKING77 over SmolLM2.")
    parser.add_argument("train", type=Path, help="the CSV file, with text and category")
    parser.add_argument("output", type=Path, help="the checkpoint's folder")
    parser.add_argument("--per-intent", type=int, help="train on at most this many of each")
    arguments = parser.parse_args()

    examples = read_examples(arguments.train, arguments.per_intent)
    texts = [text for group in examples.values() for text in group]
    targets = torch.tensor([index for index, group in enumerate(examples.values()) for _ in group])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(examples)), dtype=torch.float32
    )
    states = hidden_states(texts, model.model.norm.weight.detach())
    model.score.weight.data = train_head(states, targets, len(examples))
    model.save_pretrained(arguments.output)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(arguments.output)
    print(f"Trained on {len(texts):,} texts. Export {arguments.output} with:")
    print(f'--template "{TEMPLATE}"')


if __name__ == "__main__":
    main()
