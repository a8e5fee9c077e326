"""Answers to a SQuAD file's questions: amx.QuestionAnswerer against transformers 4's pipeline."""

import argparse
import json
import string
from pathlib import Path
from typing import Any

import numpy as np

import onnxruntime_ep_amx as amx
from bench.harness import machine
from bench.harness.tables import print_table

MODEL = "distilbert/distilbert-base-cased-distilled-squad"


def compare(questions: list[tuple[Any, str]], threads: int) -> None:
    import torch
    import transformers

    torch.set_num_threads(threads)
    make_pipeline: Any = transformers.pipeline
    pipeline = make_pipeline("question-answering", MODEL, device="cpu", dtype=torch.float32)
    answerer = amx.QuestionAnswerer(MODEL, threads=threads)
    ours = [answerer.answer(asked["question"], text)[0] for asked, text in questions]
    theirs = [
        amx.Answer(found["answer"], found["score"], found["start"], found["end"])
        for asked, text in questions
        for found in [pipeline(question=asked["question"], context=text)]
    ]

    def exact_match(answers: list[amx.Answer]) -> str:
        matches = [
            _words(answer.text) in [_words(true["text"]) for true in asked["answers"]]
            for (asked, _), answer in zip(questions, answers, strict=True)
        ]
        return f"{np.mean(matches):.2%}"

    print_table(
        f"{len(questions):,} questions on {machine.cpu_name()}, {answerer.back_end} back end:",
        ["Library", "Exact match"],
        [["amx", exact_match(ours)], ["transformers, fp32", exact_match(theirs)]],
    )
    pairs = list(zip(ours, theirs, strict=True))
    same = [(a, b) for a, b in pairs if (a.start, a.end) == (b.start, b.end)]
    largest = max(abs(a.score - min(b.score, 1)) for a, b in same)
    print(f"\nThe same span: {len(same):,}, whose scores differ by at most {largest:.3f}. Others:")
    print(*(f"{a}\n{b}\n" for a, b in pairs if (a, b) not in same), sep="\n")


def _words(text: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or articles."""
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, metavar="SQUAD")
    parser.add_argument("--threads", type=int, default=machine.THREADS)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth question")
    parser.add_argument("--articles", action="store_true", help="a context is a whole article")
    arguments = parser.parse_args()
    questions = []
    for article in json.loads(arguments.squad.read_bytes())["data"]:
        whole = "\n\n".join(paragraph["context"] for paragraph in article["paragraphs"])
        questions += [
            (asked, whole if arguments.articles else paragraph["context"])
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    compare(questions[:: arguments.every], arguments.threads)
