"""LangChain and LlamaIndex, given a URL and a key and nothing else."""

import shutil
import socket
from importlib.resources import files
from unittest.mock import Mock

import numpy as np
import openai
import pytest
import tiktoken
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from llama_index.core.llms import ChatMessage
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference as TeiRerank

import onnxruntime_ep_amx as amx

TEXTS = ["the movie was good", "bad", "Zoë 🎉 語\r\n\t 1234567  <|endoftext|> it's ", "�"]
MESSAGES = [{"role": "user", "content": "good"}]


@pytest.fixture(scope="module", autouse=True)
def only_loopback(tmp_path_factory):
    """LangChain would download OpenAI's vocabulary. It gets the copy that LlamaIndex ships."""
    cache = tmp_path_factory.mktemp("tiktoken")
    shutil.copytree(files("llama_index.core") / "_static/tiktoken_cache", cache, dirs_exist_ok=True)
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(cache))
        patch.setenv("LANGSMITH_TRACING_V2", "false")
        patch.setattr(socket, "getaddrinfo", resolve_loopback)
        yield


@pytest.fixture(scope="module")
def embedder(folders):
    return amx.Embedder(folders["embedder"])


@pytest.fixture(scope="module")
def brief(folders):
    """A chat model whose context soon ends a reply, which by default nothing else limits."""
    return {"models": folders["generator"], "max_tokens": 40}


def langchain_embeddings(url, **options):
    return OpenAIEmbeddings(base_url=f"{url}/v1", api_key="unused", **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "text-embedding-3-large"},
        {"model": "embedder", "check_embedding_ctx_length": False},
    ],
    ids=str,
)
def test_langchain_gets_the_vectors_of_its_texts(server, embedder, options):
    embeddings, texts = langchain_embeddings(server.url, **options), [*TEXTS, "", "good " * 900]
    assert np.array_equal(np.float32(embeddings.embed_documents(texts)), embedder.encode(texts))
    assert np.array_equal(np.float32([embeddings.embed_query("good")]), embedder.encode("good"))


def test_langchain_chooses_among_embedders_by_the_url(start, folders, embedder):
    server = start([f"{name}={folders['embedder']}" for name in ("one", "other")])
    with pytest.raises(openai.NotFoundError):
        langchain_embeddings(server.url).embed_query("good")
    vector = langchain_embeddings(f"{server.url}/models/other").embed_query("good")
    assert np.array_equal(np.float32([vector]), embedder.encode("good"))
    assert server.metric("amx_input_tokens_total", model="other") == 2


def test_langchain_may_split_a_long_text_inside_a_character(server, embedder):
    vocabulary = tiktoken.get_encoding("cl100k_base")
    start = "good" + " good" * 8189
    assert len(vocabulary.encode(start)) == 8190 < len(vocabulary.encode(start + "🎉")) - 1
    text = start + "🎉 bad"
    # It weighs the vectors of a text's chunks by their tokens.
    mean = np.array([8191, len(vocabulary.encode(text)) - 8191]) @ embedder.encode([start, " bad"])
    vector = langchain_embeddings(server.url).embed_query(text)
    assert vector == pytest.approx(mean / np.linalg.norm(mean), abs=1e-7)


def test_ids_that_may_be_of_either_vocabulary_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain_embeddings(server.url, model="embedder").embed_query("good")
    for ids in ([5, 200_000], [5, -1], [5, "a"], [5, 101, 5]):  # 101 is inside a character.
        reply = server.ask("/v1/embeddings", {"input": ids, "model": "text-embedding-ada-002"})
        assert (reply.status, "cl100k_base" in reply.body["error"]["message"]) == (400, True)


def test_a_vocabulary_that_cannot_be_had_is_not_asked_for_again_at_once(server, monkeypatch):
    def ask(seconds):
        monkeypatch.setattr("onnxruntime_ep_amx.serving.token_ids.monotonic", lambda: seconds)
        return server.ask("/v1/embeddings", {"input": [5], "model": "text-embedding-ada-002"})

    download = Mock(side_effect=[OSError("offline"), tiktoken.get_encoding("cl100k_base")])
    monkeypatch.setattr(tiktoken, "get_encoding", download)
    for seconds in (-1200, -1199):
        assert "could not get OpenAI's vocabulary" in ask(seconds).body["error"]["message"]
    assert (ask(-600).status, download.call_count) == (200, 2)


def test_langchain_chats_and_knows_a_prompt_that_is_too_long(start, brief):
    chat = ChatOpenAI(base_url=f"{start(**brief).url}/v1", api_key="unused")
    assert chat.invoke("good").usage_metadata["output_tokens"] > 0
    expected = amx.Generator(brief["models"], max_tokens=40).generate(MESSAGES, 40, temperature=0)
    assert "".join(chunk.content for chunk in chat.stream("good", temperature=0)) == expected
    with pytest.raises(ContextOverflowError):
        chat.invoke("good " * 50)


def test_llama_index_embeds(server, embedder):
    texts = TEXTS[:2] * 60  # More than either sends at once.
    for embeddings in (
        OpenAIEmbedding(api_base=f"{server.url}/v1", api_key="unused"),
        TextEmbeddingsInference("embedder", base_url=server.url),
    ):
        vectors = embeddings.get_text_embedding_batch(texts)
        assert np.array_equal(np.float32(vectors), embedder.encode(texts))
        vector = embeddings.get_query_embedding("good")
        assert np.array_equal(np.float32([vector]), embedder.encode("good"))


def test_llama_index_reranks_all_its_documents_at_once(server, folders):
    texts = [f"{text} {number}" for number in range(50) for text in TEXTS[:2]]
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
    best = TeiRerank(base_url=server.url).postprocess_nodes(nodes, query_str="why")
    expected = amx.Reranker(folders["reranker"]).score("why", texts).tolist()
    assert [node.score for node in nodes] == expected
    assert best[0].score == max(expected)


def test_llama_index_chats_and_completes(start, brief):
    llm = OpenAILike(api_base=f"{start(**brief).url}/v1", api_key="unused")
    generator = amx.Generator(brief["models"], max_tokens=40)
    assert llm.complete("good").raw.usage.completion_tokens > 0
    assert llm.complete("good", temperature=0, max_tokens=9).text == generator.generate("good", 9)
    llm.is_chat_model = True
    *_, last = llm.stream_chat([ChatMessage(**MESSAGES[0])], temperature=0)
    assert last.message.content == generator.generate(MESSAGES, 40)
