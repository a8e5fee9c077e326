"""Answers against the pipeline of transformers 4, from raw text."""

import json

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.model import Model
from tests.support.checkpoints import make_checkpoint
from tests.support.declaring import make_bert
from tests.support.optimum_env import run_python

PIPELINE = """if True:
    import json, sys, transformers
    ask = transformers.pipeline("question-answering", sys.argv[1], device="cpu")
    print(json.dumps([ask(**call) for call in json.loads(sys.argv[2])]))
"""
QUESTION = "Was the movie good?"
CONTEXTS = [
    "The movie was neutral, said Zoë in São Paulo.",
    "  🎉 yes:\tbad\n\n语言 review ",
    "x",
    " ".join(f"n{number}" for number in range(300)),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_bert(tmp_path_factory.mktemp("spans"), "span")


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """Unfused, no tie goes the other way."""
    return amx.export_model(checkpoint, tmp_path_factory.mktemp("answerer"), fuse=False)


def test_answers_are_those_of_the_pipeline(checkpoint, folder):
    calls, answers = [], []
    for window, longest, may_lack in ((None, 15, False), (41, 15, False), (41, 2, True)):
        answers += amx.QuestionAnswerer(folder, max_tokens=window).answer(
            QUESTION, CONTEXTS, max_answer_tokens=longest, allow_no_answer=may_lack
        )
        options = {"max_seq_len": window, "max_answer_len": longest, "question": QUESTION}
        calls += [
            options | {"context": context, "handle_impossible_answer": may_lack}
            for context in CONTEXTS
        ]
    expected = json.loads(run_python("-c", PIPELINE, checkpoint, json.dumps(calls)))
    for answer, theirs in zip(answers, expected, strict=True):
        score = pytest.approx(theirs["score"], rel=1e-4)
        assert answer == amx.Answer(theirs["answer"], score, theirs["start"], theirs["end"])


@pytest.fixture
def pointing(folder, monkeypatch):
    """Its model points at `good`, the more surely after `the`, and else at no answer."""
    answerer = amx.QuestionAnswerer(folder, max_tokens=32)
    the, good = answerer._model.tokenizer.ids(["the good"])[0]

    def logits(ids):
        found = np.equal(ids, good) * np.where(np.roll(ids, 1) == the, 30, 20)
        return np.float32([[20, *found[1:]]] * 2).T

    monkeypatch.setattr(Model, "run", lambda _, rows, keep: [logits(row.ids) for row in rows])
    return answerer


def test_a_long_context_gives_the_place_where_the_answer_is_surest(pointing):
    context = "Good " + "語 bad " * 8000 + "the GOOD movie" + " no" * 100  # Of several stretches.
    (answer,) = pointing.answer("Was?", context)
    start = context.index("GOOD")
    assert answer == amx.Answer("GOOD", 1.0, start, start + 4)


def test_there_may_be_no_answer(pointing):
    found, lacking = pointing.answer("Was?", ["the good", "bad movie"], allow_no_answer=True)
    assert (found.text, lacking) == ("good", amx.Answer("", pytest.approx(1), 0, 0))
    assert pointing.answer("Was?", "bad")[0].text == "bad"
    blank = pointing.answer("Was?", ["", " \n"]) + pointing.answer(" ", "the good")
    assert blank == [amx.Answer("", 0, 0, 0)] * 3


def test_a_long_question_is_cut_and_the_context_is_not(pointing, capsys):
    (answer,) = pointing.answer("was " * 5000, "bad " * 100 + "the good")
    assert answer.start == 404
    assert "1 of 1 texts were truncated to 9 tokens" in capsys.readouterr().err


def test_bad_input_is_refused(checkpoint, folder, tmp_path):
    answerer = amx.QuestionAnswerer(folder)
    for question, context in ((None, "a"), (["a", "b"], "a"), ("a", [5])):
        with pytest.raises(ValueError, match="one string"):
            answerer.answer(question, context)
    with pytest.raises(ValueError, match="max_answer_tokens must be at least 1"):
        answerer.answer("a", "b", max_answer_tokens=0)
    with pytest.raises(ValueError, match="no room"):
        amx.QuestionAnswerer(folder, max_tokens=6)
    with pytest.raises(ValueError, match="a head for question answering"):
        amx.QuestionAnswerer(make_checkpoint(tmp_path, "bert", "tag", num_labels=2))
    with pytest.raises(ValueError, match="has a span head"):
        amx.TokenClassifier(checkpoint)
