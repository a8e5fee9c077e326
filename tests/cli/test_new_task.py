"""A task that the package has never heard of gets its class, command and job from its own file."""

import csv
import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import numpy as np
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import cli as commands
from onnxruntime_ep_amx.jobs.writing import OutputFile
from onnxruntime_ep_amx.running.model import Output
from onnxruntime_ep_amx.task_table import PAIR, TASKS, Entry
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind
from onnxruntime_ep_amx.tasks.base.options import Flag, TaskOptions
from onnxruntime_ep_amx.tasks.base.pipeline import Pipeline
from onnxruntime_ep_amx.tasks.base.task import Task
from onnxruntime_ep_amx.text.encoding import Encoded

CONTEXTS = ["=the movie was good", "so bad no movie", "yes movie"]


@dataclass(frozen=True, kw_only=True)
class FindOptions(TaskOptions):
    skip_words: Annotated[int, Flag("Leave the first N words out.", "N", min=0)] = 0


class FindTask(Task):
    """The word of a context that is nearest to a question. Each word is a row of its own."""

    NAME, OTHER_EXPORTS, OPTIONS = "find", ("embed",), FindOptions
    OUTPUT, QUERY, COLUMN = Output(("sentence_embedding",)), "question", "context"

    def encode(self, inputs, options, query=None):
        inputs = list(inputs)
        questions = super().encode([[question] for question, _ in inputs], options)
        return [Encoded(it.ids, text=text) for it, (_, text) in zip(questions, inputs, strict=True)]

    def rounds(self, inputs, options, usage):
        found = []
        for input in inputs:
            words = input.text.split()[options.skip_words :]
            question, *vectors = yield [input, *self.encoder.encode([word] for word in words)]
            best = int(np.argmin([np.linalg.norm(each - question) for each in vectors]))
            found.append((words[best], input.text.index(words[best]), len(words)))
        return found

    def columns(self, options):
        kinds = {"word": Kind.TEXT, "start": Kind.OFFSET, "words": Kind.INTEGER}
        return [
            Column(name, kind, lambda done, at=at: [each[at] for each in done.results])
            for at, (name, kind) in enumerate(kinds.items())
        ]


class Finder(Pipeline):
    TASK = FindTask


@pytest.fixture
def folder(exported, monkeypatch):
    entry = Entry(["Finder"], "Find a word.", (PAIR,))
    monkeypatch.setitem(TASKS, "find", entry)
    monkeypatch.setitem(commands._TASK_COMMANDS, "find", entry.summary)
    module = SimpleNamespace(Finder=Finder)
    monkeypatch.setitem(sys.modules, "onnxruntime_ep_amx.tasks.find", module)
    return exported("embedder").folder


def test_its_class_adds_columns_to_a_batch(folder):
    finder = pickle.loads(pickle.dumps(Finder(folder, threads=1)))
    batch = {"q": np.array(["movie"] * 3), "context": np.array(CONTEXTS)}
    added = finder(batch, question_column="q", skip_words=1)
    assert [added[name].tolist() for name in ("word", "start", "words")] == [
        ["movie"] * 3,
        [5, 10, 4],
        [3, 3, 1],
    ]
    with pytest.raises(TypeError, match="Embedder takes no labels"):
        amx.Embedder(folder, labels=["a", "b"])


def test_its_command_has_its_flags_and_writes_its_columns(cli, folder):
    assert "--question-column" in (help := cli("find", "-h").out) and "--skip-words" in help
    assert cli("find", folder, "movie", CONTEXTS[2]).out.splitlines() == [
        "context\tword\tstart\twords",
        "yes movie\tmovie\t4\t2",
    ]
    for output in ("out.csv", "out.parquet"):
        cli("find", folder, "movie", *CONTEXTS, "-o", output)
    with Path("out.csv").open() as file:
        rows = [*csv.DictReader(file), *pq.read_table("out.parquet").to_pylist()]
    assert [row["context"][int(row["start"]) :][:5] for row in rows] == ["movie"] * 6


def test_its_job_records_its_options_and_resumes(cli, folder, monkeypatch):
    rows = ({"question": "movie", "context": text} for text in CONTEXTS)
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    job = ["find", folder, "--input", "in.jsonl", "--skip-words", 1]
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "finish", lambda *_: sys.exit(3))
        cli(*job, "-o", "out.jsonl", status=3)
    resume = ["-o", "out.jsonl", "--resume"]
    assert "another skip_words" in cli(*job[:-2], *resume, status=1).err
    cli(*job, *resume)
    assert Path("out.jsonl").read_text() == cli(*job).out


@pytest.mark.parametrize("kind", ["folder", "checkpoint"])
def test_a_command_that_it_shares_goes_by_the_model(cli, folder, exported, monkeypatch, kind):
    monkeypatch.setitem(TASKS, "rerank", TASKS["rerank"]._replace(command="find"))
    reranker = getattr(exported("one_logit"), kind)
    assert cli("find", reranker, "movie", "yes", "--raw").out.startswith("document\tscore")
    assert cli("find", folder, "movie", "yes").out.startswith("context\tword")
    assert "--raw does not apply" in cli("find", folder, "movie", "yes", "--raw", status=1).err
    chosen = cli("find", folder, "movie", "yes", "--task", "rerank", status=1)
    assert "exported to embed, not to rerank" in chosen.err
