"""The real openai client gets what Generator gives, and is told what it cannot have."""

import json
import tracemalloc

import openai
import pytest
from tokenizers import processors

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.language_model import LanguageModel
from onnxruntime_ep_amx.generation.options import Options
from tests.support.checkpoints import make_tokenizer
from tests.support.generating import alone, greedy_ids, make_language_model
from tests.support.reference import load_reference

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
    model = LanguageModel(folders["generator"])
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
    for path, body in [
        ("/v1/chat/completions", {"messages": MESSAGES, "stream": True}),
        *(("/v1/completions", {"prompt": it}) for it in ("good" * 8, " no" * 9999, [5] * 8)),
    ]:
        status, _, refusal = short.ask(path, body)
        assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")
        assert "no room for a reply" in refusal["error"]["message"]


def test_a_prompt_is_read_as_laid_out_and_a_message_as_text(start, tmp_path):
    checkpoint, tokenizer = make_language_model(tmp_path / "in"), make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", pair="<|endoftext|> $A $B", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.backend_tokenizer.save(str(checkpoint / "tokenizer.json"))
    server = start(amx.export_model(checkpoint, tmp_path / "out", fuse=False))
    text = "<|im_start|>user\ngood?<|im_end|>\n<|im_start|>assistant\n"
    ids = tokenizer(text).input_ids
    assert ids[:2] == [0, 1]
    expected = tokenizer.decode(greedy_ids(load_reference(checkpoint), ids, 8), True)
    for prompt in text, "<|endoftext|>" + text, ids, [ids]:
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=8, temperature=0)
        assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == (
            expected,
            len(ids),
        )

    def tokens(content):
        messages = [{"role": "user", "content": content}]
        return server.post("/v1/chat/completions", messages=messages, max_tokens=1)["usage"]

    assert tokens("<|im_end|>")["prompt_tokens"] > tokens("")["prompt_tokens"] + 1


def test_the_checkpoint_decides_what_a_request_leaves_open(start, tmp_path):
    settings = {"temperature": 0.5, "top_p": 0.7, "top_k": 9, "min_p": 0.4}
    generation = settings | {"eos_token_id": 2, "max_new_tokens": 25, "do_sample": True}
    checkpoint = make_language_model(tmp_path / "in", generation=generation)
    folder = amx.export_model(checkpoint, tmp_path / "out")
    server, generator = start(folder), amx.Generator(folder)

    def chat(**fields):
        reply = server.post("/v1/chat/completions", messages=MESSAGES, seed=1, **fields)
        return reply["choices"][0]["message"]["content"]

    assert chat() == chat(**settings) == generator.generate(MESSAGES, 25, 0.5, 0.7, seed=1)
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0}
    for name in settings:  # Each has an effect, and gives way to the request's.
        others = {key: value for key, value in neutral.items() if key != name}
        assert chat(**others) == chat(**others, **{name: settings[name]}) != chat(**neutral)
    assert chat(temperature=0, max_tokens=40) == generator.generate(MESSAGES, 40)
    reply = server.post("/v1/completions", prompt="good", seed=1)
    assert reply["choices"][0]["text"] == generator.generate("good", 16, 0.5, 0.7, seed=1)


def test_biases_penalties_and_echo(client):
    good, bad = map(str, make_tokenizer()(" good bad").input_ids)
    request = {"model": "generator", "prompt": "yes", "max_tokens": 3, "temperature": 0}
    request |= {"logit_bias": {good: 100, bad: 50}}
    assert client.completions.create(**request).choices[0].text == " good" * 3
    assert client.completions.create(**request, echo=True).choices[0].text == "yes" + " good" * 3
    chunks = client.completions.create(**request, echo=True, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == "yes" + " good" * 3
    for penalty in {"frequency_penalty": 2}, {"extra_body": {"repetition_penalty": 9}}:
        assert (
            " bad"
            in client.completions.create(**request | penalty | {"max_tokens": 40}).choices[0].text
        )


def test_log_probabilities_are_compact_and_counted(start, folders):
    request = {"messages": MESSAGES, "max_tokens": 200, "logit_bias": {"2": -100}}
    request |= {"logprobs": True, "top_logprobs": 20}
    server = start(folders["generator"])
    server.post("/v1/chat/completions", **request | {"max_tokens": 1})
    tracemalloc.start()
    body = server.send("/v1/chat/completions", request).getresponse().read()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tokens = json.loads(body)["choices"][0]["logprobs"]["content"]
    assert [len(each["top_logprobs"]) for each in tokens] == [20] * 200
    assert peak < 5 * len(body)  # With the copies of the socket and the client.

    tight = start(folders["generator"], max_queued_bytes=len(body))
    status, _, refusal = tight.ask("/v1/chat/completions", request)
    assert (status, "max_queued_bytes" in refusal["error"]["message"]) == (413, True)
    assert tight.ask("/v1/chat/completions", request | {"max_tokens": 20}).status == 200


def test_a_stream_is_server_sent_events(server):
    reply = server.ask("/v1/completions", {"prompt": "good", "stream": True, "max_tokens": 1})
    assert reply.headers["content-type"].startswith("text/event-stream")
    event, *rest = reply.body.split(b"\n\n")
    assert json.loads(event.removeprefix(b"data: "))["object"] == "text_completion"
    assert rest == [b"data: [DONE]", b""]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty must be"),
        ({"logit_bias": {"419": 1}}, "not the id of a token"),
        ({"logit_bias": {"5": "1"}}, "logit_bias must hold numbers"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"tools": [{"type": "function"}]}, "must be a function with a name"),
        ({"response_format": {"type": "regex"}}, "response_format must be"),
        ({"extra_body": {"guided_regex": "a"}}, "guided_regex is not supported"),
        ({"stream_options": {"continuous_usage_stats": True}}, "continuous_usage_stats is not"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type image_url"),
        ({"messages": []}, "messages: List should have"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"temperature": -1}, "temperature must be"),
        ({"stop": "a" * 513}, "stop has more than 512"),
        ({"model": "embedder"}, "needs a model to generate"),
        ({"prompt": "good", "echo": True, "logprobs": 0}, "echo is not supported"),
        ({"prompt": "good", "best_of": 2}, "best_of is not supported"),
        ({"prompt": [5, "a"]}, "prompt must be"),
        ({"prompt": [5, 419]}, "outside the vocabulary"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, option, message):
    create = client.completions.create if "prompt" in option else client.chat.completions.create
    request = {"model": "generator"} | ({} if "prompt" in option else {"messages": MESSAGES})
    with pytest.raises(openai.BadRequestError, match=message):
        create(**request | option)


@pytest.mark.parametrize(
    "idle",
    [
        {"frequency_penalty": 0.0, "tools": [], "response_format": {"type": "text"}, "stop": []},
        {"tool_choice": "auto", "parallel_tool_calls": False, "function_call": "auto"},
        {"tools": [{"type": "function"}], "tool_choice": "none"},
        {"metadata": {"a": "b"}, "service_tier": "flex", "safety_identifier": "a", "store": True},
        {
            "prompt_cache_key": "a",
            "prompt_cache_retention": "24h",
            "extra_body": {"cache_salt": "b"},
        },
        {"prediction": {"type": "content", "content": "a"}, "prompt_cache_options": {"ttl": "30m"}},
        {"reasoning_effort": "none", "verbosity": "low", "modalities": ["text"], "audio": None},
        {"stream_options": {"include_obfuscation": True}},
    ],
)
def test_an_option_that_asks_for_nothing_is_taken(client, generator, idle):
    request = {"model": "generator", "messages": MESSAGES, "max_tokens": 3, "temperature": 0}
    reply = client.chat.completions.create(**request, **idle)
    assert reply.choices[0].message.content == generator.generate(MESSAGES, 3)


@pytest.mark.parametrize(
    ("message", "content"),
    [
        ({"content": None, "refusal": None, "tool_calls": None, "audio": None}, ""),
        ({"tool_calls": [{"id": "1", "type": "function"}]}, ""),
        ({"content": None, "refusal": "no"}, "no"),
        ({"content": [{"type": "refusal", "refusal": "no"}], "name": "a"}, "no"),
    ],
)
def test_an_earlier_reply_may_have_no_content(client, generator, message, content):
    def between(fields):
        return [*MESSAGES, {"role": "assistant", **fields}, MESSAGES[1]]

    request = {"model": "generator", "max_tokens": 5, "temperature": 0}
    reply = client.chat.completions.create(**request, messages=between(message))
    expected = generator.generate(between({"content": content}), 5)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected,
        expected.prompt_tokens,
    )
