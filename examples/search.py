"""Search a folder of documents, and quote the answer to a question.

python examples/search.py FOLDER "Who discovered radium?"
"""

import argparse
from pathlib import Path

import onnxruntime_ep_amx as amx

PASSAGES_READ = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="Its .txt and .md files are read, as UTF-8.")
parser.add_argument("question")
arguments = parser.parse_args()

files = sorted(file for file in arguments.folder.rglob("*") if file.suffix in (".txt", ".md"))
texts = [file.read_text(encoding="utf-8-sig", errors="replace") for file in files]
if not any(map(str.strip, texts)):
    parser.error(f"{arguments.folder} has no .txt or .md file with a text")

embedder = amx.Embedder("sentence-transformers/all-MiniLM-L6-v2")
(query,) = embedder.encode_query([arguments.question])
passages = [
    (float(chunk.vector @ query), file, text, chunk.start, chunk.end)
    for file, text, chunks in zip(files, texts, embedder.encode_chunks(texts), strict=True)
    for chunk in chunks
]
nearest = sorted(passages, reverse=True)[:PASSAGES_READ]

answerer = amx.QuestionAnswerer("distilbert/distilbert-base-cased-distilled-squad")
answers = answerer.answer(arguments.question, [text[start:end] for *_, text, start, end in nearest])
answer, (_, file, text, start, _) = max(
    zip(answers, nearest, strict=True), key=lambda it: it[0].score
)

line = text.count("\n", 0, start + answer.start)
quote = text.split("\n")[line].strip()
print(f"{answer.text!r}, with a score of {answer.score:.2f}\n{file}:{line + 1}: {quote!r}")
