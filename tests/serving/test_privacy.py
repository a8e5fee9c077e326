"""What is computed for one client does not tell how much of its text another has sent."""

import itertools

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.serving import scheduler
from onnxruntime_ep_amx.text.tokenizing import common_length
from tests.serving.servers import PATIENCE, Gate, listening, receive, wait_until
from tests.support.checkpoints import make_checkpoint

LENGTH = 90
CHAT = "/v1/chat/completions"
_firsts = itertools.product(["yes", "no", "the", "was", "movie", "good"], repeat=4)


def fresh(words=LENGTH):
    """A text that no earlier one equals, of a token for each word."""
    return " ".join([*next(_firsts), *["good"] * (words - 4)])


def guess(secret, right):
    return " ".join(secret.split()[:right] + ["bad"] * (LENGTH - right))


def chat(*contents, system=None, **fields):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": content} for content in contents]
    first = [{"role": "system", "content": system}] if system else []
    return {"messages": first + messages, "max_tokens": 1, "temperature": 0, **fields}


def zero_shot(text, template="Review {text} was ", labels=("good", "bad")):
    return {"inputs": text, "template": template, "labels": [*labels]}


# Each place where a client's text can stand: the model, the route, and the body around the text.
PLACES = {
    "prompt": ("generator", "/v1/completions", lambda text: {"prompt": text, "max_tokens": 1}),
    "message": ("generator", CHAT, chat),
    "message after a system's": ("generator", CHAT, lambda text: chat(text, system="the movie")),
    "system message": ("generator", CHAT, lambda text: chat("yes", system=text)),
    "earlier turn": ("generator", CHAT, lambda text: chat("yes", text, "no")),
    "zero-shot text": ("generator", "/predict", zero_shot),
    "zero-shot template": (
        "generator",
        "/predict",
        lambda text: zero_shot("no", text + " {text} "),
    ),
    "embedded text": ("embedder", "/embed", lambda text: {"inputs": text}),
    "embedder's instruction": (
        "embedder",
        "/embed",
        lambda it: {"inputs": "no", "instruction": it},
    ),
    "classified text": ("classifier", "/predict", lambda text: {"inputs": text}),
    "conversation": ("classifier", "/predict", lambda text: {"inputs": chat(text)["messages"]}),
    "query": ("reranker", "/rerank", lambda text: {"query": text, "texts": ["yes", "no"]}),
    "document": ("reranker", "/v2/rerank", lambda text: {"query": "no", "documents": [text]}),
    "instruction": (
        "reranker",
        "/rerank",
        lambda text: {"instruction": text, "query": "no", "texts": ["yes"]},
    ),
}


@pytest.fixture(scope="module")
def server(folders):
    app = amx.create_app([f"{name}={folder}" for name, folder in folders.items()], threads=1)
    with listening(app) as client:
        client.service = app.state.service
        yield client


def ask(server, name, path, body):
    """The reply, and how many tokens were computed for it."""
    (cache,) = (each.model.cache for each in server.service.models if each.name == name)
    before = cache.stats().missed_tokens
    reply = server.post(f"/models/{name}{path}", **body)
    return reply, cache.stats().missed_tokens - before


def cost(server, place, text, **fields):
    name, path, body = PLACES[place]
    return ask(server, name, path, body(text) | fields)[1]


def tokens_of(server, place, text):
    """Under a key of its own, all but the export's own start is computed."""
    return cost(server, place, text, prompt_cache_key=fresh(4))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("key", [None, "the victim's"])
def test_a_better_guess_saves_no_token(server, place, key):
    saved = set()
    for right in (LENGTH - 1, 0, 1, 5, 17, 70, LENGTH - 1):
        secret = fresh()
        for _ in range(2):  # What comes back is what the cache keeps best.
            cost(server, place, secret, prompt_cache_key=key)
        attempt = guess(secret, right) + " " + fresh(4)
        saved.add(tokens_of(server, place, attempt) - cost(server, place, attempt))
    assert len(saved) == 1


@pytest.mark.parametrize("place", PLACES)
def test_requests_with_one_key_share_token_by_token(server, place):
    secret, key = fresh(), fresh(4)
    cost(server, place, secret, prompt_cache_key=key)
    attempt = guess(secret, 70)
    with_key = cost(server, place, attempt, prompt_cache_key=key)
    assert with_key <= tokens_of(server, place, attempt) - 70


@pytest.mark.parametrize(
    "place",
    [
        "system message",
        "earlier turn",
        "zero-shot template",
        "instruction",
        "embedder's instruction",
    ],
)
def test_what_is_equal_as_a_whole_is_shared(server, place):
    text = fresh()
    assert cost(server, place, text) - cost(server, place, text) >= LENGTH - 1


@pytest.mark.parametrize("place", ["prompt", "embedded text", "query", "zero-shot text"])
def test_a_text_that_is_no_message_cannot_even_be_confirmed(server, place):
    cost(server, place, fresh())
    text = fresh()
    assert cost(server, place, text) == cost(server, place, text) == cost(server, place, text)


def test_a_key_keeps_even_a_whole_message_to_itself(server):
    text = fresh()
    cost(server, "message", text, prompt_cache_key="mine")
    assert cost(server, "message", text) > LENGTH


def test_another_text_after_a_system_message_costs_what_it_does_in_one_process(server, folders):
    generator, system = amx.Generator(folders["generator"]), fresh()
    for text in ("yes movie", "no the movie"):
        before = generator._model.cache.stats().missed_tokens
        expected = generator.generate(chat(text, system=system)["messages"], 1)
        reply, computed = ask(server, "generator", CHAT, chat(text, system=system))
        assert reply["choices"][0]["message"]["content"] == expected
    assert computed == generator._model.cache.stats().missed_tokens - before


def test_a_second_turn_finds_the_reply_and_a_guess_at_it_does_not(start, smollm2):
    server = start([f"chat={smollm2}"], max_tokens=256)
    question = "Count from one to thirty in words."
    first, _ = ask(server, "chat", CHAT, chat(question, max_tokens=24))
    reply = first["choices"][0]["message"]["content"]

    def saved(content):
        second, computed = ask(server, "chat", CHAT, chat(question, content, "Go on."))
        return second["usage"]["prompt_tokens"] - computed

    assert saved(reply[:-9] + "!") == saved(reply[:9] + "!") == saved("No.")
    assert saved(reply) >= first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize("path", ["/embed", "/tag"])
def test_two_requests_in_one_batch_share_no_token(start, folders, monkeypatch, tmp_path, path):
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", PATIENCE)
    folder = folders["embedder"]
    if path == "/tag":
        folder = make_checkpoint(tmp_path, "qwen3", "tag", id2label={0: "O", 1: "B-PER"})
    server, text = start([folder]), fresh()
    gate = Gate(monkeypatch, server.service.models[0], "run")
    connections = [server.send(path, {"inputs": "yes"})]
    gate.wait_for_call()
    connections += [server.send(path, {"inputs": text}) for _ in range(2)]
    (queue,) = server.service.batch_queues.values()
    wait_until(lambda: len(queue._lanes[0]._jobs) == 2)
    gate.let_go()
    _, one, other = (receive(each).body for each in connections)
    assert one == other
    assert common_length(*(row.ids for row in gate.calls[1][0])) == 0


@pytest.mark.parametrize("fuse", [True, False])
def test_scopes_change_no_bit(start, exported, tmp_path, fuse):
    folder = amx.export_model(exported("embedder").checkpoint, tmp_path, task="embed", fuse=fuse)
    vectors = start([folder]).post("/embed", inputs=["good movie"], instruction="the was")
    assert np.array_equal(
        np.float32(vectors), amx.Embedder(folder).encode(["good movie"], "the was")
    )
