"""The real clients get the same bits as the task classes give."""

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.sessions import warn_once

TEXTS = ["the movie was good", "bad", "Zoë 🎉 was neutral, " * 3, "the movie was bad"]


@pytest.fixture(scope="module")
def embedder(folders):
    return amx.Embedder(folders["embedder"])


def hub_client(url):
    return InferenceClient(url, provider="hf-inference", token="unused")


def assert_same_bits(actual, expected):
    assert np.array_equal(np.array(actual, np.float32), expected)


def test_openai(server, embedder):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        names = [each.id for each in client.models.list()]
        assert names == ["embedder", "classifier", "reranker", "tagger", "generator"]
        for options in ({}, {"encoding_format": "float"}):  # Its default is base64.
            reply = client.embeddings.create(model="embedder", input=TEXTS, dimensions=9, **options)
            assert [each.index for each in reply.data] == [0, 1, 2, 3]
            assert_same_bits([it.embedding for it in reply.data], embedder.encode(TEXTS, None, 9))
        reply = client.embeddings.create(model="embedder", input="good")
        assert (reply.model, len(reply.data), reply.usage.prompt_tokens) == ("embedder", 1, 2)

        with pytest.raises(openai.NotFoundError, match=r"embedder \(embed\)"):
            client.embeddings.create(model="text-embedding-3-small", input="good")
        for ids in ([5, 6], [[5, 6]]):
            with pytest.raises(openai.UnprocessableEntityError) as refusal:
                client.embeddings.create(model="embedder", input=ids)
            assert "check_embedding_ctx_length=False" in refusal.value.body["message"]


def test_langchain_with_its_default_model_name(start, folders, embedder, caplog):
    warn_once.cache_clear()
    url = f"{start(folders['embedder']).url}/v1"
    embeddings = OpenAIEmbeddings(base_url=url, api_key="unused", check_embedding_ctx_length=False)
    assert_same_bits(embeddings.embed_documents(TEXTS), embedder.encode(TEXTS))
    assert_same_bits([embeddings.embed_query("good")], embedder.encode("good"))
    assert "gets the only one" in caplog.text


def test_cohere(server, folders):
    scores = amx.Reranker(folders["reranker"]).score("why", TEXTS).tolist()
    best = sorted(enumerate(scores), key=lambda pair: -pair[1])

    second = cohere.ClientV2("unused", base_url=server.url)
    reply = second.rerank(model="reranker", query="why", documents=TEXTS, top_n=3)
    assert [(each.index, each.relevance_score) for each in reply.results] == best[:3]
    with pytest.raises(cohere.UnprocessableEntityError, match="max_tokens_per_doc"):
        second.rerank(model="reranker", query="why", documents=TEXTS, max_tokens_per_doc=5)

    first = cohere.Client("unused", base_url=server.url)
    documents = [TEXTS[0], *({"text": text} for text in TEXTS[1:])]
    reply = first.rerank(query="why", documents=documents, return_documents=True)
    assert [(each.index, each.relevance_score) for each in reply.results] == best
    assert [each.document.text for each in reply.results] == [TEXTS[index] for index, _ in best]


def test_huggingface_hub_embeds(server, embedder):
    client = hub_client(server.url)
    assert client.health_check()
    assert client.get_endpoint_info()["model_id"] == "embedder"
    assert_same_bits(client.feature_extraction(TEXTS), embedder.encode(TEXTS))
    assert_same_bits(
        client.feature_extraction("good", normalize=False, truncation_direction="left"),
        embedder.encode("good", normalize=False),
    )
    vectors = embedder.encode(TEXTS)
    similarities = client.sentence_similarity(TEXTS[0], TEXTS[1:])
    assert similarities == pytest.approx(vectors[1:] @ vectors[0], abs=1e-6)


def test_huggingface_hub_classifies(server, folders):
    client = hub_client(f"{server.url}/models/classifier")
    assert "classifier" in client.get_endpoint_info()["model_type"]
    (expected,) = amx.Classifier(folders["classifier"]).predict(TEXTS[0])
    assert {it.label: it.score for it in client.text_classification(TEXTS[0])} == expected.scores
    (best,) = client.text_classification(TEXTS[0], top_k=1, function_to_apply="none")
    assert (best.label, best.score) == (expected.label, expected.logits[expected.label])


def test_huggingface_hub_classifies_by_candidate_labels(server, folders):
    labels = {"good": "good!", "very bad": "very bad!"}
    classifier = amx.Classifier(folders["generator"], template="{text}\nIt is ", labels=labels)
    (expected,) = classifier.predict(TEXTS[0])
    client = hub_client(server.url)
    found = client.zero_shot_classification(TEXTS[0], [*labels], hypothesis_template="It is {}!")
    assert {it.label: it.score for it in found} == expected.scores
    with pytest.raises(OSError, match="multi_label is not supported"):
        client.zero_shot_classification(TEXTS[0], [*labels], multi_label=True)


def test_huggingface_hub_chats(server, folders):
    messages = [{"role": "user", "content": "good"}]
    client = hub_client(server.url)
    reply = client.chat_completion(messages, model="generator", max_tokens=5, temperature=0)
    expected = amx.Generator(folders["generator"]).generate(messages, 5)
    assert reply.choices[0].message.content == expected


def test_huggingface_hub_finds_entities_in_a_text_of_many_windows(server, folders):
    text = " ".join(TEXTS * 12)
    (expected,) = amx.TokenClassifier(folders["tagger"]).predict(text)
    found = hub_client(f"{server.url}/models/tagger").token_classification(text)
    assert len(expected) > 10
    assert [amx.Entity(it.entity_group, it.score, it.start, it.end) for it in found] == expected
    assert all(it.word == text[it.start : it.end] for it in found)
