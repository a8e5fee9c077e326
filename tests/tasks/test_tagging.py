"""Entities against transformers' pipeline, from raw text."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_tagger

NER = "dslim/bert-base-NER"
LABELS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC", "E-LOC"]
TEXTS = [
    "Ada Lovelace wrote from London to Charles Babbage.",
    "🎉🎉 Zoë Müller-Smith visited São Paulo!",
    "马可·波罗到过北京和上海 and then Venice",
    "  the\tmovie\nwas  good ",
    "x",
    " ".join(f"Review {n} was unbelievably good in Oslo." for n in range(12)),
]

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")


def expected_entities(checkpoint, texts, window, overlap):
    pipeline = transformers.pipeline("ner", str(checkpoint), dtype=torch.float32, device="cpu")
    pipeline.tokenizer.model_max_length = window
    return pipeline(texts, aggregation_strategy="first", stride=overlap)


def assert_same(actual, expected, tolerance):
    assert [[(it.label, it.start, it.end) for it in each] for each in actual] == [
        [(it["entity_group"], it["start"], it["end"]) for it in each] for each in expected
    ]
    scores = [it.score for each in actual for it in each]
    assert scores == pytest.approx([it["score"] for each in expected for it in each], abs=tolerance)


@pytest.fixture(scope="module", params=["bytes", "word pieces"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    make_tagger(folder, LABELS, vocab_size=28_996)
    if request.param == "word pieces":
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
