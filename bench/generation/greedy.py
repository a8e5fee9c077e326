"""How often greedy text leaves that of transformers in fp32, and how near a tie it was.

One pass of the reference over each whole reply gives what it would have chosen at every step. So
every token is compared, also those after a reply has first gone another way.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import onnxruntime_ep_amx as amx
from bench.harness import machine
from bench.harness.tables import print_table
from onnxruntime_ep_amx.generation.engine import Engine
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.running.runtime import selected_isa

Conversation = list[dict[str, str]]


def conversations(squad: Path, count: int) -> Iterator[Conversation]:
    """Bare questions and requests for a summary in turn, spread over the file."""
    articles = json.loads(squad.read_bytes())["data"]
    paragraphs = [each for article in articles for each in article["paragraphs"]]
    for index in range(count):
        paragraph = paragraphs[index * len(paragraphs) // count]
        question, summary = paragraph["qas"][0]["question"], f"Summarize: {paragraph['context']}"
        yield [{"role": "user", "content": summary if index % 2 else question}]


def our_replies(folder: Path, prompts: list[Conversation], tokens: int) -> list[list[int]]:
    model = LanguageModel(folder)
    engine = Engine(model)
    replies = [engine.add(model.prompt(each).ids, Options(tokens)) for each in prompts]
    while engine:
        engine.step()
    return [reply.ids[reply.prompt_tokens :] for reply in replies]


@torch.no_grad()
def logits_along(network: Any, prompt: list[int], reply: list[int]) -> Any:
    return network(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]


def leads(logits: Any, chosen: Any) -> Any:
    """By how much the reference prefers its own token to the chosen one, at each step."""
    return (logits.max(1).values - logits[range(len(chosen)), chosen]).numpy()


def summary(name: str, by_reply: list[Any]) -> list[str]:
    every, same = np.concatenate(by_reply), sum(not each.any() for each in by_reply)
    differ = f"{np.count_nonzero(every):,} of {len(every):,}"
    return [name, f"{same} of {len(by_reply)}", differ, f"{every.max():.4f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, help="questions in SQuAD's format")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8", "int4"])
    parser.add_argument("--prompts", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    prompts = list(conversations(arguments.squad, arguments.prompts))
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    their_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True).input_ids
    reference, halved = (
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    found: dict[str, list[Any]] = {}
    for weights in arguments.weights:
        with tempfile.TemporaryDirectory() as place:
            folder = amx.export_model(arguments.model, place, task="generate", weights=weights)
            replies = our_replies(folder, prompts, arguments.tokens)
        for prompt, reply in zip(their_ids, replies, strict=True):
            expected = logits_along(reference, prompt, reply)
            choices = {weights: reply}
            if weights == "bf16":
                choices["transformers in bf16"] = logits_along(halved, prompt, reply).argmax(1)
            for name, chosen in choices.items():
                found.setdefault(name, []).append(leads(expected, chosen))
    print_table(
        f"{arguments.model} on {selected_isa()}, {machine.cpu_name()}",
        ["Weights", "Same replies", "Other tokens", "Largest lead"],
        (summary(name, by_reply) for name, by_reply in found.items()),
    )
