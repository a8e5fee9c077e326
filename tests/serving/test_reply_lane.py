"""Which replies run when. A gate holds each step, so that no test depends on time."""

import numpy as np
import openai
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.running.scopes import without_scopes
from onnxruntime_ep_amx.serving import scheduler
from tests.serving.servers import PATIENCE, Gate, receive, wait_until
from tests.support.checkpoints import token_ids

PATH = "/v1/completions"


@pytest.fixture
def held(start, folders, monkeypatch):
    """A server of a generator and an embedder, and a gate before the first's runs."""
    gates = []

    def held(**settings):
        monkeypatch.setattr(scheduler, "SLICE_SECONDS", PATIENCE)
        server = start([folders["generator"], f"embedder={folders['embedder']}"], **settings)
        gates.append(Gate(monkeypatch, server.service.models[0].model, "next_token_logits"))
        return server, gates[-1]

    yield held
    for gate in gates:
        gate.let_go()


def request(prompt, tokens, **options):
    return {"prompt": prompt, "max_tokens": tokens, "seed": 1, **options}


def send_in_order(server, gate, bodies):
    """The first request is then in its first step, and the others wait."""
    (lane,) = server.service.reply_lanes.values()
    connections = [server.send(PATH, bodies[0])]
    gate.wait_for_call()
    before = len(lane._jobs)
    for body in bodies[1:]:
        connections.append(server.send(PATH, body))
        wait_until(lambda: len(lane._jobs) == before + len(connections) - 1)
    return connections


def steps(gate):
    """The first word of each reply in each step."""
    words = ["yes", "no", "good", "bad"]
    by_id = dict(zip(token_ids(words), words, strict=True))
    return [" ".join(by_id[without_scopes(row.ids)[0]] for row in rows) for rows, _ in gate.calls]


def text(connection):
    return receive(connection).body["choices"][0]["text"]


def test_replies_join_and_leave_at_each_step_and_keep_their_text(held, folders):
    server, gate = held()
    lengths = {"yes": 4, "no": 1, "good": 2}
    connections = send_in_order(server, gate, [request(*each) for each in lengths.items()])
    gate.let_go()
    generator = amx.Generator(folders["generator"])
    assert [*map(text, connections)] == [
        generator.generate(*each, temperature=1, seed=1) for each in lengths.items()
    ]
    assert steps(gate) == ["yes", "yes no good", "yes good", "yes"]
    assert server.metric("amx_generated_tokens_total") == server.metric("amx_batch_size_sum") == 7
    assert server.metric("amx_first_token_seconds_count") == 3


def test_a_long_prompt_is_read_in_pieces_between_the_tokens_of_others(held, folders):
    server, gate = held(batch_tokens=128)
    long = "no" + " good" * 99
    _, waiting = connections = send_in_order(server, gate, [request("yes", 6), request(long, 1)])
    gate.let_go()
    assert text(waiting) == amx.Generator(folders["generator"]).generate(long, 1, 1, seed=1)
    receive(connections[0])
    # Only its last tokens come into a step of the other reply.
    read = [
        (step, len(rows[-1].ids)) for step, (rows, _) in zip(steps(gate), gate.calls, strict=True)
    ]
    assert [length for step, length in read if "no" in step] == [32, 64, 96, 100]
    assert [length for step, length in read if step == "no"][:3] == [32, 64, 96]


def test_a_prompt_passes_a_longer_one(held):
    server, gate = held(batch_tokens=128)
    bodies = [request("yes" + " good" * 399, 1), request("no" + " good" * 99, 1)]
    connections = send_in_order(server, gate, bodies)
    gate.let_go()
    assert [receive(each).status for each in connections] == [200, 200]
    assert steps(gate).count("no") == 4
    assert steps(gate)[-1] == "yes"


def test_prompts_that_the_cache_cannot_hold_together_are_each_computed_once(held, folders):
    server, gate = held(batch_tokens=128, kv_cache_mb=0.25)
    model = server.service.models[0].model
    length = model.cache.capacity * 2 // 3
    prompts = [word + " good" * length for word in ("yes", "no", "bad")]
    before = model.cache.stats().missed_tokens
    connections = send_in_order(server, gate, [request(prompt, 3) for prompt in prompts])
    gate.let_go()
    generator = amx.Generator(folders["generator"])
    assert [*map(text, connections)] == [generator.generate(p, 3, 1, seed=1) for p in prompts]
    assert model.cache.stats().missed_tokens - before < 3.5 * length


def test_requests_take_turns_at_the_places_for_replies(held):
    server, gate = held(max_replies=2)
    connections = send_in_order(server, gate, [request("yes", 1, n=6), request("no", 1)])
    gate.let_go()
    assert [len(receive(each).body["choices"]) for each in connections] == [6, 1]
    assert steps(gate) == ["yes yes", "yes no", "yes yes", "yes"]


def test_a_request_need_not_wait_for_the_replies_that_fill_all_places(held):
    server, gate = held(max_replies=4)
    connections = send_in_order(server, gate, [request("yes", 9, n=4), request("no", 2)])
    gate.let_go()
    assert [receive(each).status for each in connections] == [200, 200]
    assert steps(gate)[:4] == ["yes yes yes yes", *["yes yes yes no"] * 2, "yes yes yes yes"]


def test_more_requests_than_places_take_turns_at_each_step(held, folders):
    server, gate = held(max_replies=2)
    words = ["yes", "no", "good"]
    connections = send_in_order(server, gate, [request(word, 3) for word in words])
    gate.let_go()
    generator = amx.Generator(folders["generator"])
    assert [*map(text, connections)] == [generator.generate(w, 3, 1, seed=1) for w in words]
    assert steps(gate) == ["yes", "no good", "yes no", "yes good", "no good"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_replies_of_a_client_that_has_left_are_dropped(held, stream):
    server, gate = held(max_replies=1)
    bodies = [
        request("yes", 99, stream=stream),
        request("no", 99, stream=stream),
        request("bad", 1),
    ]
    running, waiting, staying = send_in_order(server, gate, bodies)
    gate.let_go(1)
    gate.wait_for_call(2)
    if stream:
        with running.getresponse() as response:
            assert response.readline().startswith(b"data: {")
    running.close()
    waiting.close()
    wait_until(lambda: server.metric("amx_requests_total", status="499") == 2)
    gate.let_go()
    assert receive(staying).status == 200
    assert steps(gate) == ["yes", "no", "bad"]
    assert server.metric("amx_queued_tokens") == server.metric("amx_open_requests") == 0


def test_a_stream_counts_against_the_limits_until_it_ends(held):
    server, gate = held(max_queued_tokens=4)
    (running,) = send_in_order(server, gate, [request("yes", 9, stream=True)])
    gate.let_go(3)
    wait_until(lambda: server.metric("amx_queued_tokens") == 4)
    refusal = server.ask(PATH, request("no", 1, stream=True))
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    gate.let_go()
    assert receive(running).body.endswith(b"[DONE]\n\n")
    assert server.ask(PATH, request("no", 1, n=4)).status == 200
    assert server.ask(PATH, request("no", 1, n=5)).status == 413


def test_a_reply_keeps_no_other_model_waiting(held):
    server, gate = held()
    (running,) = send_in_order(server, gate, [request("yes", 99)])
    embedding = server.send("/embed", {"inputs": "good"})
    wait_until(lambda: server.service.batch_queues[server.service.models[1]]._lanes.get(0))
    gate.let_go(1)
    assert receive(embedding).status == 200
    gate.let_go()
    assert receive(running).status == 200


def test_a_reply_that_fails_takes_no_other_with_it(held, monkeypatch):
    server, gate = held()
    model = server.service.models[0].model
    run = model.next_token_logits

    def spoiled(rows, keep):
        for row, logits in zip(rows, run(rows, keep), strict=True):
            yield logits * np.nan if without_scopes(row.ids[:1]) == token_ids(["bad"]) else logits

    monkeypatch.setattr(model, "next_token_logits", spoiled)
    bodies = [request("yes", 3), request("bad", 3, stream=True), request("no", 3)]
    connections = send_in_order(server, gate, bodies)
    gate.let_go()
    assert [receive(each).status for each in connections] == [200, 500, 200]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_run_that_fails_ends_a_stream_with_its_error(held, monkeypatch):
    server, gate = held()

    def failing(*_):
        raise RunError("It broke")

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        gate.let_go(1)
        stream = client.completions.create(model="out", **request("yes", 9), stream=True)
        gate.wait_for_call(2)
        with monkeypatch.context() as patch:
            patch.setattr(server.service.models[0].model, "_infer", failing)
            gate.let_go()
            with pytest.raises(openai.APIError, match="It broke"):
                list(stream)
    wait_until(lambda: server.metric("amx_requests_total", status="424") == 1)
    assert server.ask(PATH, request("no", 2)).status == 200
    assert steps(gate)[2:] == ["no", "no"]
