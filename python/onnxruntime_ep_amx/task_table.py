"""The tasks. docs/architecture.md says how to add one.

An entry holds what must be known without importing the task: by the package as it is imported, by
`ort-amx --help`, and by the export. All else is in tasks/NAME.py.
"""

from typing import Literal, NamedTuple

Form = tuple[str, ...]  # The texts of one input, by the names that a template has for them.

TEXT, PAIR = ("text",), ("query", "document")


class Entry(NamedTuple):
    public: list[str]  # The names that the package takes from the task's file.
    summary: str | None  # Of its command. None if that is written by hand, or is another task's.
    forms: tuple[Form, ...] = (TEXT,)  # Empty if it reads no text.
    # A template's {instruction} has the checkpoint's default, or must be given. A prompt is for
    # queries alone: without one a text goes in bare, and without a template it opens the text.
    instruction: Literal["default", "required", "prompt"] = "default"
    command: str | None = None  # Another task, whose command runs the models that declare this one.


TASKS = {
    "classify": Entry(
        ["Classifier", "Prediction"], "Label texts or images.", (TEXT, PAIR), "required"
    ),
    "rerank": Entry(["Reranker"], "Score documents from 0 to 1, against a query.", (PAIR,)),
    "embed": Entry(
        ["Embedder", "Chunk"], "Turn texts or images into vectors.", instruction="prompt"
    ),
    "embed_sparse": Entry(
        ["SparseEmbedder", "SparseVector"], None, instruction="prompt", command="embed"
    ),
    "embed_tokens": Entry(["MultiVectorEmbedder"], None, instruction="prompt", command="embed"),
    "tag": Entry(
        ["TokenClassifier", "Entity"], "Find or redact the entities in texts of any length."
    ),
    "answer": Entry(
        ["QuestionAnswerer", "Answer"], "Find a question's answer in texts of any length.", (PAIR,)
    ),
    "classify_image": Entry(["ImageClassifier"], None, forms=(), command="classify"),
    "embed_image": Entry(["ImageEmbedder"], None, forms=(), command="embed"),
    "generate": Entry(["Generator"], None),
}
