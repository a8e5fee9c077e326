"""Models with no layers, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Dense
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import VOCAB_SIZE, make_tokenizer
from tests.support.static import TABLE, save_model2vec

TEXTS = ["good", "", "the movie was bad", "neutral " * 700 + "no yes " * 300]
RANDOM = np.random.default_rng(1)
WEIGHTS, MAPPING = RANDOM.random(VOCAB_SIZE), RANDOM.integers(0, 7, VOCAB_SIZE, np.int32)


def assert_embeds_alike(folder, prompt_name=None):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, prompt_name=prompt_name)
    found = amx.Embedder(folder).encode(TEXTS, prompt_name=prompt_name, normalize=False)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"path": "0_StaticEmbedding"},
        {"cut_at": 33},
        {"weights": WEIGHTS},
        {"embeddings": (TABLE[:7] * 30).astype(np.int8), "mapping": MAPPING, "weights": WEIGHTS},
    ],
    ids=["plain", "in a subfolder", "cut", "weighted", "quantized"],
)
def test_model2vec(tmp_path, stored):
    assert_embeds_alike(save_model2vec(tmp_path / "saved", **stored))


def test_as_sentence_transformers_saves_it(tmp_path):
    modules = [StaticEmbedding(make_tokenizer(closing_token=True), TABLE), Dense(19, 5)]
    model = SentenceTransformer(modules=modules, prompts={"query": "Query: "})
    model.save(str(tmp_path), create_model_card=False)
    assert_embeds_alike(tmp_path, "query")


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        ({"embeddings": TABLE[0]}, {}, "no table"),
        ({"embeddings": TABLE[:7]}, {}, "vectors for only 7"),
        ({"weights": WEIGHTS[:7]}, {}, "a number for each token"),
        ({"mapping": MAPPING - 1}, {}, "rows that its table lacks"),
        ({}, {"weights": "int8"}, "no layers"),
        ({}, {"task": "embed_tokens"}, "only task is embed"),
        ({}, {"adapter": "retrieval"}, "no adapter"),
    ],
)
def test_refusals(tmp_path, out, stored, options, cause):
    with pytest.raises(AmxError, match=cause):
        amx.export_model(save_model2vec(tmp_path / "saved", **stored), out, **options)
