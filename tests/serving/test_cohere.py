"""Cohere's routes through its client, and rerank scores on every route, against the checkpoints."""

from base64 import b64decode
from functools import partial

import cohere
import numpy as np
import pytest
import torch
from sentence_transformers.util import quantize_embeddings

import onnxruntime_ep_amx as amx
from tests.serving.servers import listening
from tests.support.declaring import make_bert, save_cross_encoder, save_embedder

TEXTS = ["the movie was good", "bad", "yes no neutral", "the movie was bad"]
PROMPTS = {"query": "query: ", "document": "document: ", "Clustering": "review: "}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each folder, and the model as sentence-transformers runs it."""
    root = tmp_path_factory.mktemp("cohere")
    embedder = save_embedder(root / "embedder", make_bert(root / "bare"), prompts=PROMPTS)
    # As ms-marco-MiniLM does, it asks for logits.
    base = make_bert(root / "scored", "score", num_labels=1)
    reranker = save_cross_encoder(root / "reranker", base, activation_fn=torch.nn.Identity())
    return {
        name: (amx.export_model(root / name, root / "out" / name, fuse=False), reference)
        for name, reference in (("embedder", embedder), ("reranker", reranker))
    }


@pytest.fixture(scope="module")
def server(models):
    with listening(amx.create_app([folder for folder, _ in models.values()], threads=1)) as client:
        yield client


@pytest.fixture(scope="module")
def first(server):
    return cohere.Client("unused", base_url=server.url)


@pytest.fixture(scope="module")
def second(server):
    return cohere.ClientV2("unused", base_url=server.url)


@pytest.fixture(scope="module")
def embedder(models):
    return amx.Embedder(models["embedder"][0])


def embed(client, texts=TEXTS, input_type="classification", **options):
    return client.embed(
        model="embed-v4.0", texts=texts, input_type=input_type, **options
    ).embeddings


def scores(reply):
    return [each.relevance_score for each in sorted(reply.results, key=lambda each: each.index)]


@pytest.mark.parametrize("path", ["/", "/invocations", "/rerank", "/v1/rerank", "/v2/rerank"])
def test_scores_run_from_0_to_1_where_the_checkpoint_gives_logits(server, models, path):
    logits = models["reranker"][1].predict([("why", text) for text in TEXTS])
    assert amx.Reranker(models["reranker"][0]).score("why", TEXTS) == pytest.approx(
        logits, abs=1e-5
    )
    order = np.argsort(-logits).tolist()
    for raw, expected in ((None, 1 / (1 + np.exp(-logits))), (True, logits)):
        if path.startswith("/v"):
            reply = server.post(path, query="why", documents=TEXTS, raw_scores=raw)
            ranked = {each["index"]: each["relevance_score"] for each in reply["results"]}
        else:
            reply = server.post(path, query="why", texts=TEXTS, raw_scores=raw)
            ranked = {each["index"]: each["score"] for each in reply}
        assert list(ranked) == order
        assert list(ranked.values()) == pytest.approx(expected[order], abs=1e-5)


def test_scores_that_round_to_1_keep_their_order(server, monkeypatch):
    async def logits(*_):
        return np.float32([[30], [50], [40]])

    monkeypatch.setattr("onnxruntime_ep_amx.serving.service.Call._run", logits)
    ranked = server.post("/rerank", query="why", texts=TEXTS[:3])
    assert ranked == [{"index": index, "score": 1} for index in (1, 2, 0)]


def test_both_clients_rerank_with_their_defaults(server, first, second):
    best = [(it["index"], it["score"]) for it in server.post("/rerank", query="why", texts=TEXTS)]
    reply = second.rerank(model="rerank-v3.5", query="why", documents=TEXTS, top_n=3, priority=5)
    assert [(each.index, each.relevance_score) for each in reply.results] == best[:3]
    assert reply.meta.billed_units.search_units == 1

    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    reply = first.rerank(query="why", documents=documents, return_documents=True)
    assert [(each.index, each.relevance_score) for each in reply.results] == best
    assert [each.document.text for each in reply.results] == [TEXTS[index] for index, _ in best]


def test_documents_are_cut_and_their_fields_chosen(first, second):
    def plain(*documents):
        return scores(first.rerank(query="why", documents=documents, max_chunks_per_doc=10))

    cut = second.rerank(model="any", query="why", documents=TEXTS[:2], max_tokens_per_doc=2)
    assert scores(cut) == plain("the movie", "bad")
    document = {"title": "yes", "text": "good", "url": "no"}
    for names, text in ((["title"], "yes"), (["title", "none", "text"], "title: yes\ntext: good")):
        reply = first.rerank(query="why", documents=[document], rank_fields=names)
        assert scores(reply) == plain(text)


def test_both_clients_embed_with_their_defaults(first, second, embedder):
    texts = TEXTS * 30  # The first client sends two requests, and merges the replies.
    reply = first.embed(texts=texts)
    assert np.array_equal(np.float32(reply.embeddings), embedder.encode(texts))
    assert (reply.texts, reply.meta.billed_units.input_tokens) == (texts, 30 * (12 + 2 * 4))
    assert np.array_equal(np.float32(embed(second).float_), embedder.encode(TEXTS))
    inputs = [{"content": [{"type": "text", "text": text}]} for text in TEXTS]
    assert embed(second, None, inputs=inputs) == embed(second)


def test_an_input_type_takes_the_checkpoints_prompt(second, models):
    reference = models["embedder"][1]
    for input_type, encode in (
        ("search_query", reference.encode_query),
        ("search_document", reference.encode_document),
        ("clustering", partial(reference.encode, prompt_name="Clustering")),
        ("classification", reference.encode),
    ):
        expected = encode(TEXTS, normalize_embeddings=True)
        assert np.allclose(embed(second, TEXTS, input_type).float_, expected, atol=1e-5)


def test_embedding_types(first, second, embedder):
    vectors = embedder.encode(TEXTS)
    found = embed(second, embedding_types=["int8", "uint8", "binary", "ubinary", "base64"])
    assert found.float_ is None
    assert [b64decode(each) for each in found.base64] == [each.tobytes() for each in vectors]
    for name in ("binary", "ubinary"):
        assert getattr(found, name) == quantize_embeddings(vectors, name).tolist()
    assert np.abs(np.array(found.int8) / 127 - vectors).max() <= 0.5 / 127
    assert np.array_equal(np.array(found.uint8) - 128, found.int8)
    assert embed(first, TEXTS[:1], embedding_types=["int8"]).int8 == found.int8[:1]


def test_truncate_max_tokens_and_output_dimension(second, embedder):
    for truncate, kept in (("END", "the movie"), ("START", "was good")):
        found = embed(second, TEXTS[:1], truncate=truncate, max_tokens=4, output_dimension=9)
        assert np.array_equal(np.float32(found.float_), embedder.encode(kept, dimensions=9))
    with pytest.raises(cohere.BadRequestError, match="Input 1: It has more than"):
        embed(second, ["good", "good " * 9000], truncate="NONE")


def test_the_client_raises_its_own_errors(second, start, models):
    with pytest.raises(cohere.BadRequestError, match="images is not supported"):
        embed(second, images=["data:image/png;base64,"])
    with pytest.raises(cohere.BadRequestError, match="relevant_spans is not supported"):
        second.rerank(model="any", query="a", documents=["b"], relevant_spans={"mode": "enabled"})
    locked = start(models["embedder"][0], api_key="sesame")
    with pytest.raises(cohere.UnauthorizedError, match="API key"):
        embed(cohere.ClientV2("wrong", base_url=locked.url))
