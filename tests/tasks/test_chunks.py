"""Chunks cover a text, fit their limit, and have the vectors of their own texts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.text import chunks as chunking
from tests.support.declaring import make_decoder, save_embedder

PARTS = [
    "the movie ",
    "Good. ",
    "\n",
    "\r\n\r\n",
    " ",
    "語。",
    "😀",
    "e\u0301",
    "x" * 70,
    "<|im_end|>",
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("chunks")
    base = make_decoder(root / "base", closing_token=True)
    theirs = save_embedder(root / "saved", base, prompts={"document": "Document: "})
    return amx.Embedder(amx.export_model(root / "saved", root / "out", fuse=False)), theirs


def texts_of(text, chunks):
    return [text[chunk.start : chunk.end] for chunk in chunks]


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(PARTS), max_size=60).map("".join), st.sampled_from([0, 9]))
def test_chunks_cover_the_text_and_fit(models, text, overlap):
    ours, _ = models
    with pytest.MonkeyPatch.context() as patch:  # So that a text takes several stretches.
        patch.setattr(chunking, "WINDOW", 100)
        patch.setattr(chunking, "_STRETCH_CHARACTERS_PER_TOKEN", 1)
        (chunks,) = ours.encode_chunks([text], 30, overlap)
    uses = np.zeros(len(text), int)
    for chunk in chunks:
        uses[chunk.start : chunk.end] += 1
    assert all(used or character.isspace() for used, character in zip(uses, text, strict=True))
    assert overlap or uses.max(initial=0) <= 1
    assert [it.start for it in chunks] == sorted({it.start for it in chunks})
    rows = ours._task.encoder.encode(([it] for it in texts_of(text, chunks)), None, "document")
    assert all(len(row.ids) <= 30 for row in rows)


def test_vectors_are_those_of_the_chunks_as_documents(models):
    ours, theirs = models
    texts = ["The movie was good. " * 40, "", "bad"]
    long, empty, short = ours.encode_chunks(texts, 40, overlap=12, normalize=False)
    assert (empty, texts_of(texts[2], short)) == ([], ["bad"])
    assert long[1].start < long[0].end
    expected = theirs.encode_document(texts_of(texts[0], long))
    assert np.allclose([chunk.vector for chunk in long], expected, atol=1e-5)
    ((chunk,),) = ours.encode_chunks("bad", instruction="yes ", dimensions=5)
    assert_array_equal(chunk.vector, ours.encode("bad", "yes ", 5)[0])


@pytest.mark.parametrize(
    "parts, between",
    [
        (["No. The movie was bad, yes. No", "No. The movie was good, yes. No"], "\n\n"),
        (["The movie was good, yes the movie was.", "The movie was bad, no the movie was."], " "),
        (["今天天气很好。", "我们去公园吧！"], ""),  # noqa: RUF001
        (["यह घर है।", "वह पेड़ है।"], " "),
    ],
)
def test_cuts_fall_at_paragraphs_and_sentences(models, parts, between):
    ours, theirs = models
    whole = len(theirs.tokenizer(f"Document: {(text := between.join(parts))}")["input_ids"])
    assert texts_of(text, ours.encode_chunks(text, whole)[0]) == [text]
    assert texts_of(text, ours.encode_chunks(text, whole - 1)[0]) == parts


def test_a_batch_of_rays_gets_a_row_for_each_chunk(models):
    ours, texts = models[0], ["good " * 600, "bad"]
    batch = ours({"id": np.array([7, 8]), "text": np.array(texts)}, chunks=True)
    assert list(batch) == ["id", "chunk", "start", "end", "embedding"]
    assert batch["id"].tolist() == [7, 7, 8]  # Chunks have 512 tokens, though the model has more.
    assert_array_equal(batch["embedding"], ours.encode_document(batch["chunk"]))


@pytest.mark.parametrize(
    "texts, options, cause",
    [
        ([], {"max_tokens": 0}, "from 1 to 1024"),
        ([], {"max_tokens": 1025}, "from 1 to 1024"),
        ([], {"max_tokens": 5}, "no room"),
        ([], {"max_tokens": 30, "overlap": 30}, "overlap must be from 0 to"),
        ([], {"overlap": -1}, "overlap must be from 0 to"),
        ([None], {}, "one string"),
        (["a\ud800"], {}, "not valid Unicode"),
    ],
)
def test_bad_input_is_refused(models, texts, options, cause):
    with pytest.raises(ValueError, match=cause):
        models[0].encode_chunks(texts, **options)
