"""The calls that are timed. Their shapes are fixed, and their tokens are new each time."""

import csv
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

Ids = NDArray[np.int64]
Batch = dict[str, Ids]

PAD_ID = 0
QUESTIONS = "questions"
QUESTIONS_IN_A_BATCH = 32


@dataclass(frozen=True)
class RandomTokens:
    vocab_size: int
    name = "random"

    def draw(self, random: np.random.Generator, length: int) -> Ids:
        return random.integers(PAD_ID + 1, self.vocab_size, length)


class Questions:
    """Real texts, as a model's tokenizer spells them."""

    def __init__(self, path: Path, tokenizer_file: Path) -> None:
        self.name = path.stem
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokenizer.no_padding()
        self._rows = [np.array(tokenizer.encode(text).ids) for text in read_questions(path)]
        self._by_length = defaultdict(list)
        for row in self._rows:
            self._by_length[len(row)].append(row)
        self._joined = np.concatenate([row[1:-1] for row in self._rows])

    def draw(self, random: np.random.Generator, length: int) -> Ids:
        """A question of this length or, if there is none, a run of them as one text."""
        if rows := self._by_length.get(length):
            return rows[random.integers(len(rows))]
        start = random.integers(len(self._joined))
        words = self._joined.take(start + np.arange(length - 2), mode="wrap")
        return np.concatenate([self._rows[0][:1], words, self._rows[0][-1:]])

    def typical_lengths(self, count: int) -> tuple[int, ...]:
        """Evenly spaced quantiles, so that every batch has a typical share of padding."""
        lengths = sorted(map(len, self._rows))
        return tuple(lengths[int((i + 0.5) / count * len(lengths))] for i in range(count))


Texts = RandomTokens | Questions


def read_questions(path: Path) -> list[str]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        texts = [row["text"] for row in csv.DictReader(file) if row.get("text")]
    if not texts:
        raise SystemExit(f"{path} has no texts in a column named text.")
    return texts


def read_paragraphs(path: Path, count: int) -> list[str]:
    """Evenly spaced through a file in SQuAD's format."""
    articles = json.loads(path.read_text())["data"]
    paragraphs = [each["context"] for article in articles for each in article["paragraphs"]]
    return paragraphs[:: max(1, len(paragraphs) // count)][:count]


def list_photos(folder: Path) -> list[Path]:
    photos = sorted(x for x in folder.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        raise SystemExit(f"{folder} has no JPEG files.")
    return photos


@dataclass(frozen=True)
class Workload:
    title: str
    lengths: tuple[int, ...]
    shared: int = 0  # The texts begin with this many tokens in common.

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def is_padded(self) -> bool:
        return len(set(self.lengths)) > 1

    def draw(self, random: np.random.Generator, texts: Texts | int) -> Batch:
        """A batch, padded on the right. A number stands for random tokens below it."""
        if isinstance(texts, int):
            texts = RandomTokens(texts)
        mask = np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]
        ids = np.full(mask.shape, PAD_ID)
        ids[mask] = np.concatenate([texts.draw(random, length) for length in self.lengths])
        ids[:, : self.shared] = ids[0, : self.shared]
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def without_padding(batch: Batch) -> list[Batch]:
    """A batch for each run of texts that have the same length."""
    lengths = batch["attention_mask"].sum(axis=1)
    runs = np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(lengths)) + 1)
    return [{name: x[rows, : lengths[rows[0]]] for name, x in batch.items()} for rows in runs]


WORKLOADS = {
    **{str(n): Workload(f"{n:,} tokens", (n,)) for n in (16, 32, 128, 512, 2048)},
    "ragged": Workload("8 texts of 9 to 128 tokens", tuple(range(9, 129, 17))),
    "shared": Workload("8 texts that share 96 of 128 tokens", (128,) * 8, shared=96),
}


def workloads_for(texts: Texts, is_encoder: bool) -> dict[str, Workload]:
    if not is_encoder:
        return {name: WORKLOADS[name] for name in ("32", "128", "512", "2048", "ragged", "shared")}
    workloads = {name: WORKLOADS[name] for name in ("16", "32", "128", "512")}
    if isinstance(texts, Questions):
        lengths = texts.typical_lengths(QUESTIONS_IN_A_BATCH)
        title = f"{len(lengths)} questions of {min(lengths)} to {max(lengths)} tokens"
        workloads[QUESTIONS] = Workload(title, lengths)
    return workloads
