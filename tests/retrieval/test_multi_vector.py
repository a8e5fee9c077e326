"""Multi-vector embeddings and MaxSim, against sentence-transformers."""

import numpy as np
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import (
    HierarchicalTokenPooling,
    MultiVectorMask,
)
from sentence_transformers.sentence_transformer.modules import Pooling

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import AmxError
from tests.support.checkpoints import edit_config
from tests.support.declaring import HIDDEN, make_decoder
from tests.support.families import FAMILIES
from tests.support.hybrids import HYBRIDS
from tests.support.retrievers import (
    TEXTS,
    make_encoder,
    projection,
    save_multi_vector,
    save_pylate,
    save_stanford,
    saved,
)

FIXED = {"strategy": "fixed", "length": 12}
MARKERS = {"query_prefix": "[Q] ", "document_prefix": "[D] "}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("base"), added=MARKERS.values())


def assert_agrees(folder, checkpoint, tolerance=2e-5):
    theirs, ours = st.MultiVectorEncoder(str(checkpoint)), amx.MultiVectorEmbedder(folder)
    queries, documents = theirs.encode_query(TEXTS), theirs.encode_document(TEXTS)
    found = ours.encode_query(TEXTS) + ours.encode_document(TEXTS)
    for vectors, expected in zip(found, queries + documents, strict=True):
        np.testing.assert_allclose(vectors, expected.numpy(), atol=tolerance, strict=True)
    scores = amx.Reranker(folder).score(TEXTS[0], TEXTS)
    expected = theirs.similarity(queries[:1], documents)[0].numpy()
    np.testing.assert_allclose(scores, expected, atol=tolerance * len(queries[0]), rtol=1e-6)


def several_steps(folder, base):
    steps = [
        projection(outputs=50, bias=True, activation_function=torch.nn.GELU(), use_residual=True),
        MultiVectorMask(["good", "absent"], skiplist_tasks=["query", "document"]),
        projection(50),
        Normalize(),  # Of a sentence's vector, and so of nothing.
    ]
    expansion = {"strategy": "min", "length": 9, "token": "[PAD]"}
    return save_multi_vector(folder, base, steps, query_expansion=expansion, query_length=20)


def dense_embedder(folder, base):
    steps = [Pooling(HIDDEN), projection(module_input_name="sentence_embedding"), Normalize()]
    return saved(st.SentenceTransformer, folder, [Transformer(str(base)), *steps])


LAYOUTS = {
    "its own": save_multi_vector,
    "attended": lambda *both: save_multi_vector(
        *both, query_expansion=FIXED | {"attend": True}, document_length=70
    ),
    "unread expansion": lambda *both: save_multi_vector(
        *both, [projection()], query_expansion=FIXED
    ),
    "a mean, cut dimensions and kept ids": lambda *both: save_multi_vector(
        *both,
        [projection(), MultiVectorMask(keep_only_token_ids=[13, 14, 15])],
        {"similarity_fn_name": "meanmaxsim", "truncate_dim": 10},
    ),
    "several steps": several_steps,
    "a dense embedder's projection": dense_embedder,
    "PyLate": lambda *both: save_pylate(
        *both, model_type="ColBERT", query_length=10, document_length=33, **MARKERS
    ),
    "PyLate without expansion": lambda *both: save_pylate(
        *both,
        model_type="ColBERT",
        query_length=10,
        do_query_expansion=False,
        skiplist_words=["!"],
        prompts={"query": "review "},
        **MARKERS,
    ),
    "early PyLate": lambda *both: save_pylate(
        *both, query_prefix="[unused0]", document_prefix="[unused1]", attend_to_mask_tokens=True
    ),
    "Stanford": lambda folder, _: save_stanford(folder),
    "Stanford's settings": lambda folder, _: save_stanford(
        folder,
        query_token_id="[unused1]",
        doc_maxlen=21,
        attend_to_mask_tokens=True,
        mask_punctuation=False,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_librarys_vectors(layout, base, tmp_path, in_fp32):
    checkpoint = LAYOUTS[layout](tmp_path / "model", base)
    chosen = {"task": "embed_tokens"} if layout == "a dense embedder's projection" else {}
    assert_agrees(in_fp32(checkpoint, **chosen), checkpoint)


@pytest.mark.parametrize("family", ["roberta", "modernbert", "qwen3", "lfm2"])
def test_a_fused_model_computes_the_expansion_that_no_token_sees(family, tmp_path):
    if family == "qwen3":
        base = make_decoder(tmp_path / "base")
    elif family == "lfm2":
        base = make_decoder(tmp_path / "base", family=family, **HYBRIDS[family])
    else:
        base = make_encoder(tmp_path / "base", family, **FAMILIES[family].config)
    checkpoint = save_multi_vector(tmp_path / "model", base, query_expansion=FIXED)
    assert_agrees(checkpoint, checkpoint, tolerance=0.02)


def test_a_text_has_the_same_bits_alone_and_in_a_batch(colbert):
    assert_agrees(colbert, colbert, tolerance=0.02)
    embedder, alone = amx.MultiVectorEmbedder(colbert), amx.MultiVectorEmbedder(colbert, threads=1)
    for method in ("encode_query", "encode_document"):
        for text, vectors in zip(TEXTS, getattr(embedder, method)(TEXTS), strict=True):
            assert np.array_equal(getattr(alone, method)(text)[0], vectors)


def test_max_tokens_is_the_length_of_documents(colbert, caplog):
    longer, shorter = (amx.MultiVectorEmbedder(colbert, max_tokens=count) for count in (60, 8))
    text = "good " * 99
    assert [len(it.encode_document(text)[0]) for it in (longer, shorter)] == [60, 8]
    assert len(longer.encode_query(text)[0]) == 12
    assert "truncated to 12 tokens" in caplog.text
    assert np.array_equal(shorter.encode_query(text), longer.encode_query("good " * 5))


def test_a_text_cannot_spell_a_marker(colbert):
    embedder = amx.MultiVectorEmbedder(colbert)
    assert np.array_equal(*embedder.encode_document(["[unused0] good", "[ unused0 ] good"]))


def test_what_would_give_other_vectors_is_refused(base, tmp_path, in_fp32):
    pooled = save_multi_vector(tmp_path / "pooled", base, [HierarchicalTokenPooling(2)])
    left = save_multi_vector(tmp_path / "left", base, query_expansion=FIXED)
    edit_config(left, "tokenizer_config.json", padding_side="left")
    deberta = make_encoder(tmp_path / "base", "deberta-v2", **FAMILIES["deberta-v3"].config)
    cases = {
        "HierarchicalTokenPooling": pooled,
        "padding_side": left,
        "DeBERTa": save_multi_vector(tmp_path / "deberta", deberta, query_expansion=FIXED),
        "no projection": saved(st.SentenceTransformer, tmp_path / "bare", [Transformer(str(base))]),
        "no multi-vector model": base,
    }
    for message, checkpoint in cases.items():
        with pytest.raises(AmxError, match=message):
            in_fp32(checkpoint, task="embed_tokens")
