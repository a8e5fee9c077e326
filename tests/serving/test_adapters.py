"""The adapters, in LangChain's and LlamaIndex's own stores and retrievers."""

import asyncio
import pickle
import threading

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.vectorstores import InMemoryVectorStore
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import NodeWithScore, TextNode

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import langchain, llama_index
from onnxruntime_ep_amx.running.model import Model
from tests.support.declaring import TEXTS, make_bert, save_embedder

QUERY = "was the movie good"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its folder, and the cosines of sentence-transformers for QUERY and TEXTS."""
    root = tmp_path_factory.mktemp("adapters")
    prompts = {"query": "query : ", "document": "document : "}
    model = save_embedder(root / "saved", make_bert(root / "bert"), prompts=prompts)
    cosines = model.similarity(model.encode_query(QUERY), model.encode_document(TEXTS))[0]
    folder = amx.export_model(root / "saved", root / "out", fuse=False)
    return folder, pytest.approx(dict(zip(TEXTS, cosines.tolist(), strict=True)), abs=1e-5)


@pytest.fixture
def reranker(exported):
    """Its folder, and the best two of TEXTS with their scores."""
    folder = exported("one_logit").folder
    scores = amx.Reranker(folder).score(QUERY, TEXTS)
    return folder, [(TEXTS[index], scores.item(index)) for index in np.argsort(-scores)[:2]]


@pytest.fixture
def off_the_loop(monkeypatch):
    """Runs a coroutine, during which no model may run on the event loop's thread."""

    def run(coroutine):
        threads, original = set(), Model.run
        with monkeypatch.context() as patch:
            patch.setattr(
                Model, "run", lambda *it: threads.add(threading.get_ident()) or original(*it)
            )
            result = asyncio.run(coroutine)
        assert threads and threading.get_ident() not in threads
        return result

    return run


def test_langchain_searches(embedder, off_the_loop):
    folder, expected = embedder
    embeddings = pickle.loads(pickle.dumps(langchain.Embeddings(folder, threads=1)))
    found = InMemoryVectorStore.from_texts(TEXTS, embeddings).similarity_search_with_score(QUERY)
    assert {it.page_content: score for it, score in found} == expected
    store = off_the_loop(InMemoryVectorStore.afrom_texts(TEXTS, embeddings))
    found = off_the_loop(store.asimilarity_search_with_score(QUERY))
    assert {it.page_content: score for it, score in found} == expected
    assert embeddings.embed_documents([]) == []
    assert len(langchain.Embeddings(folder, dimensions=5).embed_query(QUERY)) == 5


def test_langchain_reranks_copies(reranker, off_the_loop):
    folder, expected = reranker
    compressor = pickle.loads(pickle.dumps(langchain.Reranker(folder, top_n=2)))
    documents = [Document(text, id=text, metadata={"page": 1}) for text in TEXTS]
    found = compressor.compress_documents(documents, QUERY)
    assert [(it.id, it.metadata) for it in found] == [
        (text, {"page": 1, "relevance_score": score}) for text, score in expected
    ]
    assert off_the_loop(compressor.acompress_documents(documents, QUERY)) == found
    assert all(it.metadata == {"page": 1} for it in documents)
    assert compressor.compress_documents([], QUERY) == []


def test_llama_index_retrieves(embedder, off_the_loop):
    folder, expected = embedder
    model = pickle.loads(pickle.dumps(llama_index.Embedding(folder, threads=1, embed_batch_size=3)))
    index = VectorStoreIndex([TextNode(text=text) for text in TEXTS], embed_model=model)
    retriever = index.as_retriever(similarity_top_k=len(TEXTS))
    assert {it.text: it.score for it in retriever.retrieve(QUERY)} == expected
    assert {it.text: it.score for it in off_the_loop(retriever.aretrieve(QUERY))} == expected
    vectors = model.get_text_embedding_batch(TEXTS)
    assert off_the_loop(model.aget_text_embedding_batch(TEXTS)) == vectors
    assert off_the_loop(model.aget_text_embedding(TEXTS[3])) == vectors[3]
    assert len(llama_index.Embedding(folder, dimensions=5).get_text_embedding("a")) == 5


def test_llama_index_reranks(reranker, off_the_loop):
    folder, expected = reranker
    processor = pickle.loads(pickle.dumps(llama_index.Reranker(folder, 2)))
    nodes = [NodeWithScore(node=TextNode(text=text), score=7) for text in TEXTS]
    found = processor.postprocess_nodes(nodes, query_str=QUERY)
    assert [(it.text, it.score) for it in found] == expected
    assert off_the_loop(processor.apostprocess_nodes(nodes, query_str=QUERY)) == found
    assert {it.score for it in nodes} == {7}
    with pytest.raises(ValueError, match="needs the query"):
        processor.postprocess_nodes(nodes)


@pytest.mark.parametrize("module", [langchain, llama_index])
def test_bad_arguments_are_refused(reranker, module):
    with pytest.raises(ValueError, match="top_n"):
        module.Reranker(reranker[0], top_n=-1)
    with pytest.raises(TypeError, match="takes no topn"):
        module.Reranker(reranker[0], topn=1)
