"""How often a SQuAD file's question finds its own article first: embedded whole, or in chunks."""

import argparse
import json
from pathlib import Path

import numpy as np

import onnxruntime_ep_amx as amx
from bench.harness import machine
from bench.harness.tables import print_table

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path, metavar="SQUAD")
    parser.add_argument("--threads", type=int, default=machine.THREADS)
    arguments = parser.parse_args()
    articles = [each["paragraphs"] for each in json.loads(arguments.squad.read_bytes())["data"]]
    texts = ["\n\n".join(paragraph["context"] for paragraph in each) for each in articles]
    questions = [
        (asked["question"], index)
        for index, article in enumerate(articles)
        for paragraph in article
        for asked in paragraph["qas"]
    ]

    embedder = amx.Embedder(MODEL, threads=arguments.threads)
    queries = embedder.encode_query(question for question, _ in questions)
    methods = {
        "encode_document": list(embedder.encode_document(texts)[:, None]),
        "encode_chunks": [
            np.array([chunk.vector for chunk in chunks]) for chunks in embedder.encode_chunks(texts)
        ],
    }
    rows = []
    for name, vectors in methods.items():
        first = np.argmax([(queries @ each.T).max(1) for each in vectors], axis=0)
        found = np.mean(first == [index for _, index in questions])
        rows.append([name, f"{sum(map(len, vectors)):,}", f"{found:.1%}"])
    title = f"{len(questions):,} questions on {len(texts):,} articles, with {MODEL}:"
    print_table(title, ["Method", "Vectors", "Found first"], rows)
