"""Entities against transformers' pipeline, from raw text."""

import json
import re
import shutil
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.model import Model
from onnxruntime_ep_amx.tasks.tag import redacted
from onnxruntime_ep_amx.tools.verify.references.tag import WordPipeline
from tests.support.checkpoints import make_tagger

NER = "dslim/bert-base-NER"
LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC"]
TEXTS = [
    "Ada Lovelace wrote from London to Charles Babbage.",
    "🎉🎉 Zoë Müller-Smith visited São Paulo!",
    "马可·波罗到过北京和上海 and then Venice",
    "  the\tmovie\nwas  good ",
    "x",
    " ".join(f"Review {n} was unbelievably good in Oslo." for n in range(12)),
]

HARD_TEXTS = [
    "see Paris (Paris), O'Neil's R2D2 in Ærø\n\n  ❤️Zoe\u0308 £5",
    "昨日パリに行く ไปกรุงเทพวันนี้ 서울에 भारत में। 在Paris住",
    " ",
]


def expected_entities(checkpoint, texts, window, overlap, kind=None):
    options = {"dtype": torch.float32, "device": "cpu", "pipeline_class": kind}
    pipeline = transformers.pipeline("ner", str(checkpoint), **options)
    pipeline.tokenizer.model_max_length = window
    return pipeline(texts, aggregation_strategy="first", stride=overlap)


def assert_same(actual, expected, tolerance):
    assert [[(it.label, it.start, it.end) for it in each] for each in actual] == [
        [(it["entity_group"], it["start"], it["end"]) for it in each] for each in expected
    ]
    scores = [it.score for each in actual for it in each]
    assert scores == pytest.approx([it["score"] for each in expected for it in each], abs=tolerance)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    make_tagger(folder, LABELS, vocab_size=28_996)
    source = snapshot_download(NER, allow_patterns=["vocab.txt", "tokenizer_config.json"])
    (folder / "tokenizer.json").unlink()
    for name in ("vocab.txt", "tokenizer_config.json"):
        shutil.copyfile(Path(source, name), folder / name)
    return folder


@pytest.mark.parametrize("window", [512, 23, 10])
def test_entities_are_those_of_the_pipeline(checkpoint, tmp_path, window):
    """Random weights give every kind of run of labels. Unfused, no tie goes the other way."""
    frame = transformers.AutoTokenizer.from_pretrained(checkpoint).num_special_tokens_to_add()
    expected = expected_entities(checkpoint, TEXTS, window, (window - frame) // 4)
    assert len(expected[-1]) > 5
    folder = amx.export_model(checkpoint, tmp_path / "out", fuse=False)
    assert_same(amx.TokenClassifier(folder, max_tokens=window).predict(TEXTS), expected, 1e-5)


@pytest.mark.parametrize(
    ("tokenizer", "vocab_size", "labels"),
    [
        (None, 419, "O PER-B PER-I PER-L PER-U"),
        ("FacebookAI/roberta-base", 50_265, "O B-PER I-PER E-PER S-PER B-LOC"),
        ("google-t5/t5-small", 32_100, "O B_X M_X E_X S_X"),  # Of XLM-R's kind, and far smaller.
        ("sentence-transformers/all-MiniLM-L6-v2", 30_522, "O ZIP-CODE NAME"),
    ],
)
def test_any_tokenizer_and_scheme_agree_with_the_reference(tmp_path, tokenizer, vocab_size, labels):
    checkpoint = make_tagger(tmp_path / "in", labels.split(), vocab_size=vocab_size, hidden_size=24)
    if tokenizer:
        file = hf_hub_download(tokenizer, "tokenizer.json")
        transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="!").save_pretrained(
            checkpoint
        )
        shutil.copyfile(file, checkpoint / "tokenizer.json")
    texts = TEXTS + HARD_TEXTS
    frame = transformers.AutoTokenizer.from_pretrained(checkpoint).num_special_tokens_to_add()
    expected = expected_entities(checkpoint, texts, 23, (23 - frame) // 4, WordPipeline)
    assert sum(map(len, expected[-3:])) > 8
    folder = amx.export_model(checkpoint, tmp_path / "out", fuse=False)
    assert_same(amx.TokenClassifier(folder, max_tokens=23).predict(texts), expected, 1e-5)


def test_a_long_text_holds_no_more_memory_than_a_shorter(checkpoint, monkeypatch):
    tagger = amx.TokenClassifier(checkpoint)
    (name,) = tagger._model.tokenizer.ids(["Paris"])[0]

    def logits(_, rows, keep):
        return [np.eye(len(LABELS), dtype="f")[3 * np.equal(row.ids, name)] for row in rows]

    def peak(sentences):
        text = "International understanding characterizes contemporary architecture. " * sentences
        text += "Paris"
        tracemalloc.start()
        (found,) = tagger.predict(text)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [(it.label, text[it.start : it.end]) for it in found] == [("LOC", "Paris")]
        return most

    monkeypatch.setattr(Model, "_run_batch", logits)
    monkeypatch.setattr("onnxruntime_ep_amx.tasks.base.rounds._ROUND_TOKENS", 1000)
    assert peak(4500) < 1.3 * peak(1500)


def test_a_text_gets_the_same_entities_in_any_batch(checkpoint):
    tagger = amx.TokenClassifier(checkpoint, max_tokens=23)
    texts = ["", *TEXTS, " "]
    together = tagger.predict(texts)
    assert together == [tagger.predict(text)[0] for text in texts]
    assert together[0] == []
    assert tagger.predict([]) == []
    column = tagger({"text": np.array(texts, object)})["entities"]
    assert json.loads(json.dumps(column.tolist())) == [list(map(asdict, it)) for it in together]


@pytest.mark.parametrize("bad", [("a", "b"), [{"role": "user", "content": "a"}], None, "\ud800"])
def test_what_is_no_text_is_refused(checkpoint, bad):
    with pytest.raises(ValueError, match=r"one string|not valid Unicode"):
        amx.TokenClassifier(checkpoint).predict(["good", bad])


def test_the_published_model_finds_names_at_the_callers_offsets():
    long = "The weather was fine that day. " * 90 + "Then Marie Curie left Warsaw."
    texts = [*TEXTS[:3], long]
    found = amx.TokenClassifier(NER).predict(texts)
    assert_same(found, expected_entities(NER, texts, 512, 127), 0.01)
    named = [
        [text[it.start : it.end] for it in each] for text, each in zip(texts, found, strict=True)
    ]
    assert "São Paulo" in named[1]
    assert named[3] == ["Marie Curie", "Warsaw"]


@pytest.mark.parametrize("window", [512, 10])
def test_redacting_replaces_what_any_window_found(checkpoint, window):
    tagger = amx.TokenClassifier(checkpoint, max_tokens=window)
    for labels in (None, ["PER", "MISC"], "LOC"):
        results = tagger.redact([*TEXTS, ""], labels)
        assert results.pop() == ""
        for text, entities, result in zip(TEXTS, tagger.predict(TEXTS), results, strict=True):
            assert [it.text for it in entities] == [text[it.start : it.end] for it in entities]
            for entity in reversed([it for it in entities if it.label in (labels or it.label)]):
                text = f"{text[: entity.start]}[{entity.label}]{text[entity.end :]}"
            left, at_most = (re.sub(r"\[[A-Z]+\]", "", each) for each in (result, text))
            characters = iter(at_most)
            assert all(character in characters for character in left)
            assert result == text or window == 10
    for labels in (["B-PER"], ["per"], []):
        with pytest.raises(ValueError, match="some of PER, LOC, MISC"):
            tagger.redact(TEXTS, labels)


def test_no_part_of_overlapping_entities_is_left():
    found = [amx.Entity("LOC", 0.9, 9, 21), amx.Entity("PER", 0.6, 3, 14), amx.Entity("X", 1, 4, 6)]
    assert redacted("To Marie Curie Street.", found) == "To [PER]."
