"""Search a folder of documents, and quote the answer to a question.

python examples/search.py FOLDER "Who discovered radium?"
"""

import argparse
import heapq
from pathlib import Path

import onnxruntime_ep_amx as amx

PASSAGES_RERANKED = 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="Its .txt and .md files are read, as UTF-8.")
parser.add_argument("question")
arguments = parser.parse_args()

texts = {}
for file in sorted(arguments.folder.rglob("*")):
    if file.suffix.lower() in (".txt", ".md") and file.is_file():
        try:
            texts[file] = file.read_text(encoding="utf-8-sig")
        except UnicodeError:
            parser.error(f"{file} is not in UTF-8")
if not any(map(str.strip, texts.values())):
    parser.error(f"{arguments.folder} has no .txt or .md file with a text")

embedder = amx.Embedder("sentence-transformers/all-MiniLM-L6-v2")
(query,) = embedder.encode_query([arguments.question])
passages = [
    (file, chunk)
    for file, chunks in zip(texts, embedder.encode_chunks(texts.values()), strict=True)
    for chunk in chunks
]
nearest = heapq.nlargest(PASSAGES_RERANKED, passages, key=lambda it: float(it[1].vector @ query))

# The answerer finds a span even in a passage that has no answer, so it gets only the best one.
contexts = [texts[file][chunk.start : chunk.end] for file, chunk in nearest]
reranker = amx.Reranker("cross-encoder/ms-marco-MiniLM-L6-v2")
best = int(reranker.score(arguments.question, contexts).argmax())
answerer = amx.QuestionAnswerer("distilbert/distilbert-base-cased-distilled-squad")
(answer,) = answerer.answer(arguments.question, [contexts[best]])

file, chunk = nearest[best]
line = texts[file].count("\n", 0, chunk.start + answer.start)
quote = texts[file].split("\n")[line].strip()
print(f"{answer.text!r}, with a score of {answer.score:.2f}\n{file}:{line + 1}: {quote!r}")
