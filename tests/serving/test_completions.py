"""The real openai client gets what Generator gives, and is told what it cannot have."""

import json

import openai
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.options import Options
from onnxruntime_ep_amx.running.language_model import LanguageModel
from tests.support.generating import alone

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word for /v1/completions.

MESSAGES = [{"role": "system", "content": "yes\nno"}, {"role": "user", "content": "Zoë 🎉 good"}]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 3}


@pytest.fixture(scope="module")
def generator(folders):
    return amx.Generator(folders["generator"])


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def scored(folders):
    """A greedy reply's tokens, each with the two most likely in its place."""
    model = LanguageModel(folders["generator"], "generate")
    return lambda prompt: alone(model, model.prompt(prompt).ids, Options(12, top_logprobs=2))[1]


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED])
def test_a_chat_is_generators_whole_or_streamed(client, generator, options):
    expected = generator.generate(MESSAGES, 30, **options)
    request = {"model": "generator", "messages": MESSAGES, "max_completion_tokens": 30, **options}
    reply = client.chat.completions.create(**request)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert (reply.object, choice.finish_reason, choice.logprobs) == (
        "chat.completion",
        "length",
        None,
    )
    assert counts(reply.usage) == (expected.prompt_tokens, 30)

    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options=usage)
    choices = [each.choices[0] for each in chunks]
    assert len(choices) > 5
    assert "".join(each.delta.content for each in choices) == expected
    assert [each.delta.role for each in choices[:2]] == ["assistant", None]
    assert [each.finish_reason for each in choices[-2:]] == [None, "length"]
    assert (last.id, last.choices, last.usage) == (chunks[0].id, [], reply.usage)


def test_a_chat_may_have_a_developer_and_parts(client, generator):
    parts = [{"type": "text", "text": word} for word in ("yes", "no")]
    messages = [{"role": "developer", "content": parts}, MESSAGES[1]]
    reply = client.chat.completions.create(
        model="generator", messages=messages, max_tokens=9, seed=1
    )
    assert reply.choices[0].message.content == generator.generate(MESSAGES, 9, 1, seed=1)


def test_a_chats_log_probabilities(client, scored):
    def fields(token):
        return bytes(token.bytes), token.logprob

    request = {"model": "generator", "messages": MESSAGES, "max_tokens": 12, "temperature": 0}
    request |= {"logprobs": True, "top_logprobs": 2}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (client.chat.completions.create(**request), streamed):
        tokens = reply.choices[0].logprobs.content
        assert len(tokens) == 12
        for token, expected in zip(tokens, scored(MESSAGES), strict=True):
            assert [*map(fields, [token, *token.top_logprobs])] == [
                *map(fields, [expected, *expected.top])
            ]


def test_completions_of_several_prompts_come_in_order(client, generator):
    prompts = ["the movie was", "bad"]
    expected = [generator.generate(each, 16, 1, seed=seed) for each in prompts for seed in (5, 6)]
    request = {"model": "generator", "prompt": prompts, "n": 2, "seed": 5}
    reply = client.completions.create(**request)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(expected))
    assert counts(reply.usage) == (
        sum(each.prompt_tokens for each in expected[::2]),
        sum(each.completion_tokens for each in expected),
    )
    texts = [""] * 4
    for chunk in client.completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_a_completions_log_probabilities(client, scored):
    request = {"model": "generator", "prompt": "good", "max_tokens": 12, "temperature": 0}
    (choice,) = client.completions.create(**request, logprobs=2).choices
    found, expected = choice.logprobs, scored("good")
    assert found.tokens == [each.text for each in expected]
    assert found.token_logprobs == [each.logprob for each in expected]
    assert [max(each.values()) for each in found.top_logprobs] == found.token_logprobs
    assert found.text_offset == [len("good" + "".join(found.tokens[:end])) for end in range(12)]
    (choice,) = client.completions.create(**request, logprobs=0).choices
    assert choice.logprobs.top_logprobs == [{each.text: each.logprob} for each in expected]


def test_a_reply_ends_at_a_stop_string_or_with_the_context(client, generator, start, folders):
    text = generator.generate("good", 30)
    request = {"model": "generator", "prompt": "good", "max_tokens": 30, "temperature": 0}
    (choice,) = client.completions.create(**request, stop=["never", text[9:12]]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[9:12])], "stop")

    short = start(folders["generator"], max_tokens=8)
    reply = short.post("/v1/completions", **request)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 8)
    refusal = short.ask("/v1/completions", request | {"prompt": "good" * 8})
    assert "no room for a reply" in refusal.body["error"]["message"]


def test_a_stream_is_server_sent_events(server):
    reply = server.ask("/v1/completions", {"prompt": "good", "stream": True, "max_tokens": 1})
    assert reply.headers["content-type"].startswith("text/event-stream")
    event, *rest = reply.body.split(b"\n\n")
    assert json.loads(event.removeprefix(b"data: "))["object"] == "text_completion"
    assert rest == [b"data: [DONE]", b""]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty is not supported"),
        ({"logit_bias": {"5": 1}}, "logit_bias is not supported"),
        ({"tools": [{"type": "function"}]}, "tools is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"extra_body": {"min_p": 0.1}}, "min_p is not supported"),
        ({"stream_options": {"continuous_usage_stats": True}}, "continuous_usage_stats is not"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type image_url"),
        ({"messages": []}, "messages: List should have"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"temperature": -1}, "temperature must be"),
        ({"stop": "a" * 513}, "stop has more than 512"),
        ({"model": "embedder"}, "needs a model to generate"),
        ({"prompt": "good", "echo": True}, "echo is not supported"),
        ({"prompt": [5, 6]}, "token ids are not supported"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, option, message):
    create = client.completions.create if "prompt" in option else client.chat.completions.create
    request = {"model": "generator"} | ({} if "prompt" in option else {"messages": MESSAGES})
    with pytest.raises(openai.UnprocessableEntityError, match=message):
        create(**request | option)


def test_an_option_that_asks_for_nothing_is_taken(client):
    idle = {"frequency_penalty": 0.0, "tools": [], "response_format": {"type": "text"}, "stop": []}
    reply = client.chat.completions.create(
        model="generator", messages=MESSAGES, max_tokens=1, **idle
    )
    assert reply.usage.completion_tokens == 1
