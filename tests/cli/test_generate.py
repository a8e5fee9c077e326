"""The commands, on a language model."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.completion import Stream
from onnxruntime_ep_amx.jobs.writing import OutputFile
from onnxruntime_ep_amx.messages import log
from tests.support.checkpoints import edit_config
from tests.support.generating import language_model, make_language_model  # noqa: F401

TEMPLATE = "Review: {text}\nSentiment: "
SYSTEM, USER = {"role": "system", "content": "neutral"}, {"role": "user", "content": "good?"}


@pytest.fixture
def folder(language_model):  # noqa: F811
    return language_model().folder


@pytest.fixture
def texts(cli):
    Path("in.csv").write_text("text\nthe movie was\nCafé 語\n" + "no " * 1100 + "\n")
    return "--input", "in.csv"


def test_generate_prints_what_the_class_gives(cli, folder, monkeypatch):
    generator = amx.Generator(folder)
    flags = ["--max-new-tokens", 9, "--temperature", 0.8, "--top-p", 0.9, "--seed", 4]
    Path("earlier.json").write_text(json.dumps([SYSTEM]))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("語?".encode())))
    for arguments, prompt in [
        (["good?"], "good?"),
        (["-"], "語?"),
        (["good?", "--chat"], [USER]),
        (["good?", "--conversation", "earlier.json"], [SYSTEM, USER]),
    ]:
        result = cli("generate", folder, *arguments, *flags)
        assert result.out == generator.generate(prompt, 9, 0.8, 0.9, 4) + "\n"
        assert "cut at max_new_tokens" in result.err


def test_generate_refuses_what_is_no_prompt(cli, folder):
    assert "Give a PROMPT" in cli("generate", folder, status=1).err
    causes = {"[": "not valid JSON", "{}": "must hold a list", "[{}]": "role", "[]": "no messages"}
    for content, cause in causes.items():
        Path("bad.json").write_text(content)
        assert cause in cli("generate", folder, "--conversation", "bad.json", status=1).err


def test_a_reply_cannot_control_a_terminal(cli, folder, monkeypatch):
    monkeypatch.setattr(Stream, "__iter__", lambda _: iter(["\x1b", "[2J\r\x9b\n"]))
    assert cli("generate", folder, "a").out == "\x1b[2J\r\x9b\n\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("generate", folder, "a").out == "\\x1b[2J\\r\\x9b\n"


def test_on_a_terminal_a_warning_starts_a_line(cli, folder, monkeypatch):
    def stream(_):
        yield "one"
        log.warning("Mind")
        yield "two"

    monkeypatch.setattr(Stream, "__iter__", stream)
    monkeypatch.setattr(Stream, "_warn", lambda _: None)
    assert cli("generate", folder, "a").out == "onetwo\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = cli("generate", folder, "a")
    assert (result.out, result.err) == ("one\ntwo\n", "Mind\n")


def test_classify_takes_a_template_and_labels(cli, folder):
    spelled = ["--labels", "up=good movie", "--labels", "up=yes", "--labels", "bad, no"]
    for flags, labels in [
        (["--labels", "good, bad movie"], ["good", "bad movie"]),
        (spelled, {"up": ["good movie", "yes"], "bad, no": "bad, no"}),
    ]:
        arguments = "the movie", "--template", TEMPLATE, *flags, "--output-format", "jsonl"
        row = json.loads(cli("classify", folder, *arguments).out)
        (expected,) = amx.Classifier(folder, template=TEMPLATE, labels=labels).predict("the movie")
        assert (row["label"], row["score"]) == (expected.label, pytest.approx(expected.score))


def test_a_classifier_with_labels_of_its_own_refuses_others(classify):
    assert "built in" in classify("good", "--labels", "a,b", status=1).err


def test_resume_notices_another_template_or_other_labels(cli, folder, texts, monkeypatch):
    def job(template=TEMPLATE, labels="a=good,b=bad movie", **expected):
        flags = "--template", template, "--labels", labels, "-o", "out.csv", "--resume"
        return cli("classify", folder, *texts, *flags, **expected)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "finish", interrupt)
        job(status=130)
    assert "another template" in job(template="Query: {text} ", status=1).err
    assert "other labels" in job(labels="a=good,b=bad", status=1).err
    job()


def test_verify_compares_replies(cli, language_model, texts):  # noqa: F811
    checkpoint, folder = language_model(weights="fp32")
    result = cli("verify", folder, *texts, "--tolerance", 1e-5)
    assert re.search(r"The same reply: +100.00%", result.out)
    assert "Row 3 is left out: The prompt has more than 1,024 tokens" in result.err

    other = make_language_model("other", seed=1)
    assert "past the tol" in cli("verify", folder, *texts, "--checkpoint", other, status=1).err
    ending = shutil.copytree(checkpoint, "ending")
    edit_config(ending, "generation_config.json", eos_token_id=list(range(400)))
    assert "by up to 1," in cli("verify", folder, *texts, "--checkpoint", ending, status=1).err


def test_verify_scores_labels_of_several_tokens(cli, language_model, texts):  # noqa: F811
    labels = ["--label", "a=good", "--label", "b=good movie", "--label", "c=bad"]
    flags = "-o", "out", "--no-fuse", "--template", TEMPLATE, *labels
    cli("export", language_model().checkpoint, *flags)
    cli("verify", "out", *texts, "--tolerance", 1e-5)


def test_inspect_takes_a_language_model(cli, language_model):  # noqa: F811
    assert "Embedding" in cli("inspect", language_model("llama").folder, "--tokens", 9).out
