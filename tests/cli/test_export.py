"""The choices that `export` leaves to its user, and what it says of its own."""

import json
import math
from pathlib import Path

import peft
import pytest
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.stored.folder import read_manifest
from tests.support.checkpoints import edit_config
from tests.support.declaring import make_decoder
from tests.support.reference import load_reference


@pytest.fixture
def export(cli):
    return lambda *arguments, **how: cli("export", "-o", "out", "--no-fuse", *arguments, **how).err


def test_the_summary_of_a_model_that_declares_everything(export):
    assert export(make_decoder("model", "score")).splitlines() == [
        "Task:   classify",
        "Input:  the text as it is",
        "Length: 1,024 tokens; a longer text keeps its start",
        "Output: softmax for 'negative', 'neutral', 'positive'",
    ]


@pytest.mark.parametrize(
    ("folder", "options", "flags", "said"),
    [
        ("model", {"num_labels": 1}, ["--task", "rerank"], "Warning: this decoder gets"),
        ("Qwen3-Reranker-0.6B/last", {"num_labels": 1}, [], "Guess: the template of Qwen3-Rer"),
        ("model", {}, ["--task", "embed"], "appends no closing token"),
        ("model", {}, ["--task", "embed"], "Guess: lasttoken pooling"),
        ("model", {}, ["--template", r"{text}\nSo:"], r"a backslash and a letter, \n"),
        ("model", {}, ["--template", "{text} {label}"], "{label} is no placeholder"),
    ],
    ids=range(6),
)
def test_a_guess_or_a_likely_mistake_is_announced(export, folder, options, flags, said):
    assert said in export(make_decoder(folder, "score", **options), *flags)


def test_a_multi_label_adapter_needs_two_flags(export):
    base = load_reference(make_decoder("base", "score"))
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained("adapter")
    edit_config("base", id2label=..., label2id=...)
    said = export("adapter")
    assert "--problem-type" in said and "--label-names" in said

    flags = ["--problem-type", "multi_label_classification", "--label-names", "a, b,c"]
    assert "Guess" not in export("adapter", *flags)
    (prediction,) = amx.Classifier("out").predict("good")
    sigmoids = {name: 1 / (1 + math.exp(-prediction.logits[name])) for name in "abc"}
    assert prediction.scores == pytest.approx(sigmoids)


def test_two_labels_of_one_name(export):
    edit_config(make_decoder("model", "score"), id2label={"0": "a", "1": "b", "2": "a"})
    assert "2 labels are named 'a'" in export("model", status=1)
    assert "3 labels, and 2 names" in export("model", "--label-names", "a,b", status=1)
    export("model", *(part for name in ("a, or not", "b", "c") for part in ("--label-names", name)))
    assert amx.Classifier("out").labels == ["a, or not", "b", "c"]


@pytest.mark.parametrize("declared", [True, False])
def test_truncation_from_the_left_keeps_the_end(export, declared):
    checkpoint = make_decoder("model", "score")
    if declared:
        edit_config(checkpoint, "tokenizer_config.json", truncation_side="left")
    edit_config(checkpoint, "tokenizer_config.json", model_max_length=24)
    export(checkpoint, *([] if declared else ["--truncation-side", "left"]))
    pipeline = transformers.pipeline("text-classification", "model")
    pipeline.tokenizer.truncation_side = "left"
    texts = ["the movie was " * 99 + end for end in ("good", "bad")]
    expected = [each["score"] for each in pipeline(texts, truncation=True)]
    assert expected[0] != pytest.approx(expected[1], abs=1e-3)
    scores = [each.score for each in amx.Classifier("out").predict(texts)]
    assert scores == pytest.approx(expected, abs=1e-5)


def test_a_template_from_a_file(export):
    Path("prompt.txt").write_bytes("\ufeffCafé: {text}\r\nSo:\n".encode())
    export(make_decoder("model", "score"), "--template-file", "prompt.txt")
    assert read_manifest("out").template == "Café: {text}\nSo:\n"
    both = ["--template-file", "prompt.txt", "--template", "{text}"]
    assert "not both" in export("model", *both, status=1)


def test_info_as_json(cli):
    facts = json.loads(cli("info", "--json").out)
    usable = [each["name"] for each in facts["back_ends"] if each["available"]]
    assert usable == amx.available_isas() and facts["back_end"] in usable
    assert facts["library"] == amx.get_library_path()
