"""The real clients get the same bits as the task classes give."""

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient

import onnxruntime_ep_amx as amx

TEXTS = ["the movie was good", "bad", "Zoë 🎉 was neutral, " * 3, "the movie was bad"]


@pytest.fixture(scope="module")
def embedder(folders):
    return amx.Embedder(folders["embedder"])


def hub_client(url):
    return InferenceClient(url, provider="hf-inference", token="unused")


def assert_same_bits(actual, expected):
    assert np.array_equal(np.array(actual, np.float32), expected)


def test_openai(server, folders, embedder):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        names = [each.id for each in client.models.list()]
        assert names == list(folders)
        for options in ({}, {"encoding_format": "float"}):  # Its default is base64.
            reply = client.embeddings.create(model="embedder", input=TEXTS, dimensions=9, **options)
            assert [each.index for each in reply.data] == [0, 1, 2, 3]
            assert_same_bits([it.embedding for it in reply.data], embedder.encode(TEXTS, None, 9))
        reply = client.embeddings.create(model="embedder", input="good")
        assert (reply.model, len(reply.data), reply.usage.prompt_tokens) == ("embedder", 1, 2)


def test_openai_may_send_what_asks_for_nothing(server, folders):
    messages = [{"role": "user", "content": "good"}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.chat.completions.create(
            model="gpt-4o",
            messages=messages,
            max_tokens=5,
            temperature=0,
            tool_choice="auto",
            parallel_tool_calls=True,
            metadata={"team": "a"},
            service_tier="flex",
            safety_identifier="someone",
            prompt_cache_key="ours",
            user="someone",
        )
    expected = amx.Generator(folders["generator"]).generate(messages, 5)
    assert reply.choices[0].message.content == expected


def test_openai_gets_the_statuses_and_codes_that_it_acts_on(start, folders, monkeypatch):
    server = start(folders["embedder"], api_key="sesame", max_queued_tokens=100)

    def error(key="sesame", **options):
        with (
            openai.OpenAI(base_url=server.url, api_key=key, max_retries=0) as client,
            pytest.raises(openai.APIStatusError) as refusal,
        ):
            client.embeddings.create(model="any", input="good", **options)
        return refusal.value.status_code, refusal.value.type, refusal.value.code

    assert error("wrong") == (401, "invalid_request_error", "invalid_api_key")
    assert error(dimensions=999) == (400, "invalid_request_error", None)
    with monkeypatch.context() as patch:
        patch.setattr(server.service, "queued_tokens", 100)
        assert error() == (429, "rate_limit_error", "rate_limit_exceeded")
    monkeypatch.setattr(server.service.models[0].model, "_session", None)
    assert error() == (500, "server_error", None)


def test_huggingface_hub_embeds(server, embedder):
    client = hub_client(server.url)
    assert client.health_check()
    assert client.get_endpoint_info()["model_id"] == "embedder"
    for each in (client, InferenceClient(server.url, token="unused")):
        assert_same_bits(each.feature_extraction(TEXTS), embedder.encode(TEXTS))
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


def test_huggingface_hub_chats(server, folders):
    messages = [{"role": "user", "content": "good"}]
    client = hub_client(server.url)
    reply = client.chat_completion(messages, model="generator", max_tokens=5, temperature=0)
    expected = amx.Generator(folders["generator"]).generate(messages, 5)
    assert reply.choices[0].message.content == expected


def test_huggingface_hub_finds_an_answer_in_a_text_of_many_windows(server, folders):
    texts = [" ".join(TEXTS * 12), "good movie"]
    answerer = amx.QuestionAnswerer(folders["answerer"])
    expected = answerer.answer("Was it?", texts, max_answer_tokens=3)
    found = hub_client(server.url).question_answering("Was it?", texts[0], max_answer_len=3)
    assert amx.Answer(found.answer, found.score, found.start, found.end) == expected[0]
    inputs = {"question": "Was it?", "context": texts}
    both = server.post("/answer", inputs=inputs, max_answer_len=3)
    assert [amx.Answer(*each.values()) for each in both] == expected


def test_huggingface_hub_finds_entities_in_a_text_of_many_windows(server, folders):
    text = " ".join(TEXTS * 12)
    (expected,) = amx.TokenClassifier(folders["tagger"]).predict(text)
    found = hub_client(f"{server.url}/models/tagger").token_classification(text)
    assert len(expected) > 10
    assert [amx.Entity(it.entity_group, it.score, it.start, it.end) for it in found] == expected
    assert all(it.word == text[it.start : it.end] for it in found)
    ignored = expected[0].label
    kept = server.post("/tag", inputs=text, parameters={"ignore_labels": ["O", ignored]})
    assert [it["start"] for it in kept] == [it.start for it in expected if it.label != ignored]
