"""Time a reranker on 20 documents against one query, next to as many tokens as are distinct.

The yardstick is a raw session of the same model, on 20 unrelated rows that together hold that many
tokens. The reranker's time includes tokenizing.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import onnxruntime_ep_amx as amx
from bench import machine
from bench.tables import print_table
from bench.timing import interleave, timed
from onnxruntime_ep_amx.running.batching import pad
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.folder import MODEL_FILE, TOKENIZER_FILE, read_manifest
from onnxruntime_ep_amx.text.encoding import Encoder
from onnxruntime_ep_amx.text.templates import (
    QWEN3_RERANKER_LABELS,
    QWEN3_RERANKER_TEMPLATE,
)
from onnxruntime_ep_amx.text.tokenizing import load_tokenizer

DOCUMENTS = 20
TARGET = 1.1


class Request(NamedTuple):
    query: str
    documents: list[str]
    tokens: int
    unrelated_rows: list[list[int]]


class Requests:
    """Random words of one token each, in Qwen3-Reranker's template."""

    def __init__(self, folder: Path, query_words: int, document_words: int) -> None:
        file = folder / TOKENIZER_FILE
        self._encoder = Encoder(file, read_manifest(folder))
        vocabulary = load_tokenizer(file).get_vocab()
        self._ids = {
            token[1:]: id
            for token, id in sorted(vocabulary.items())
            if token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()
        }
        self._lengths = [query_words] + [document_words] * DOCUMENTS
        self._random = random.Random(0)

    def __call__(self) -> Request:
        words = list(self._ids)
        query, *documents = (" ".join(self._random.sample(words, n)) for n in self._lengths)
        rows = [row.ids for row in self._encoder.encode([query, text] for text in documents)]
        distinct = len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        ids = [self._ids[word] for word in self._random.sample(words, distinct)]
        unrelated = [ids[start::DOCUMENTS] for start in range(DOCUMENTS)]
        return Request(query, documents, sum(map(len, rows)), unrelated)


def measure(folder: Path, requests: Requests, rounds: int) -> None:
    reranker = amx.Reranker(folder, threads=machine.THREADS)
    session = open_session(folder / MODEL_FILE, machine.THREADS)

    def run_raw(request: Request) -> None:
        ids, mask = pad(request.unrelated_rows)
        session.run(None, {"input_ids": ids, "attention_mask": mask})

    def rerank(request: Request) -> None:
        reranker.score(request.query, request.documents)

    contenders = {"Reranker.score": timed(rerank), "As many unrelated tokens": timed(run_raw)}
    interleave(contenders, requests, rounds=1)
    timings = interleave(contenders, requests, rounds=rounds)
    example = requests()
    distinct = sum(map(len, example.unrelated_rows))
    print_table(
        f"{machine.cpu_name()}: {example.tokens:,} tokens, {distinct:,} distinct, {rounds} rounds",
        ["Work", "Median, ms"],
        ([name, f"{timing.median * 1e3:,.0f}"] for name, timing in timings.items()),
    )
    shared, unrelated = timings.values()
    ratio = np.median(np.divide(shared.seconds, unrelated.seconds))
    print(
        f"\nMedian ratio: {ratio:.2f} (target {TARGET}, {'met' if ratio <= TARGET else 'MISSED'})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--query-words", type=int, default=16)
    parser.add_argument("--document-words", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    machine.pin_to_cores()
    with tempfile.TemporaryDirectory() as scratch:
        folder = amx.export_model(
            arguments.model,
            Path(scratch, "reranker"),
            task="rerank",
            labels=QWEN3_RERANKER_LABELS,
            template=QWEN3_RERANKER_TEMPLATE,
        )
        requests = Requests(folder, arguments.query_words, arguments.document_words)
        measure(folder, requests, arguments.rounds)


if __name__ == "__main__":
    main()
