"""Who runs when. A gate holds each batch, so that no test depends on time."""

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.messages import RunError
from onnxruntime_ep_amx.running.scopes import without_scopes
from onnxruntime_ep_amx.serving import scheduler
from tests.serving.servers import PATIENCE, Gate, receive, wait_until
from tests.support.checkpoints import token_ids

MANY = [f"{n} {'good ' * 20}" for n in range(100)]


@pytest.fixture
def held(start, folders, monkeypatch):
    """A server of a model, and a gate before that model's batches."""
    gates = []

    def held(name, *others, **settings):
        models = [f"{each}={folders[each]}" for each in (name, *others)]
        monkeypatch.setattr(scheduler, "SLICE_SECONDS", PATIENCE)
        server = start(models, **settings)
        gates.append(Gate(monkeypatch, server.service.models[0], "run"))
        return server, gates[-1]

    yield held
    for gate in gates:
        gate.let_go()


def queued(server):
    """How many requests wait in the lanes."""
    queues = server.service.batch_queues.values()
    return sum(len(lane._jobs) for queue in queues for lane in [*queue._lanes.values()])


def send_in_order(server, gate, path, bodies):
    """The first request is then running, and the others wait."""
    connections = [server.send(path, bodies[0])]
    gate.wait_for_call()
    for body in bodies[1:]:
        connections.append(server.send(path, body))
        wait_until(lambda: queued(server) == len(connections) - 1)
    return connections


def sizes(gate):
    return [len(rows) for rows, *_ in gate.calls]


def test_what_arrives_during_a_batch_makes_the_next_and_keeps_its_bits(held, folders):
    server, gate = held("embedder")
    texts = [f"the movie {n}" for n in range(9)]
    connections = send_in_order(server, gate, "/embed", [{"inputs": text} for text in texts])
    gate.let_go()
    vectors = np.float32([receive(each).body[0] for each in connections])
    assert np.array_equal(vectors, amx.Embedder(folders["embedder"]).encode(texts))
    assert sizes(gate) == [1, 8]
    assert server.metric("amx_batch_size_sum") == server.metric("amx_queue_seconds_count") == 9


def test_a_short_request_passes_long_ones_which_take_turns(held, folders):
    server, gate = held("embedder", batch_tokens=128)
    words = ["yes", "no", "bad"]
    bodies = [{"inputs": [f"{word} {text}" for text in MANY]} for word in words]
    connections = send_in_order(server, gate, "/embed", [*bodies, {"inputs": "movie"}])
    gate.let_go()
    vectors = [np.float32(receive(each).body) for each in connections]
    assert without_scopes([rows[0].ids[0] for rows, *_ in gate.calls[:7]]) == token_ids(
        ["yes", "movie", *(words * 2)[1:]]
    )
    assert max(sizes(gate)) < 10
    assert np.array_equal(vectors[1], amx.Embedder(folders["embedder"]).encode(bodies[1]["inputs"]))


def test_another_model_is_not_kept_waiting(held):
    server, gate = held("embedder", "reranker", batch_tokens=128)
    (long,) = send_in_order(server, gate, "/embed", [{"inputs": MANY}])
    short = server.send("/rerank", {"query": "why", "texts": ["good"]})
    wait_until(lambda: queued(server) == 1)
    gate.let_go(1)
    assert receive(short).status == 200
    gate.let_go()
    assert receive(long).status == 200


@pytest.mark.parametrize(("others", "stops"), [([], "0"), (["reranker"], "1")])
def test_a_model_leaves_the_cores_to_the_others_when_its_run_ends(held, others, stops):
    for served in held("embedder", *others)[0].service.models:
        options = served.model._session.get_session_options()
        assert options.get_session_config_entry("session.force_spinning_stop") == stops


def test_a_querys_documents_stay_together_and_a_shared_start_counts_once(held):
    server, gate = held("reranker", batch_tokens=256)
    # Each document follows a template and a query that alone would fill a batch.
    bodies = [{"query": f"{'why ' * 20}{n}", "texts": ["good", "bad", "yes"]} for n in range(3)]
    connections = send_in_order(server, gate, "/rerank", bodies)
    gate.let_go()
    assert [receive(each).status for each in connections] == [200] * 3
    assert min(len(row.ids) for rows, *_ in gate.calls for row in rows) > 256
    assert all(size % 3 == 0 for size in sizes(gate))


@pytest.mark.parametrize(("megabytes", "expected_sizes"), [(16, [1, 5]), (0, [1] * 6)])
def test_policies_that_come_back_cost_nothing_and_keep_their_bits(
    held, folders, megabytes, expected_sizes
):
    server, gate = held("reranker", batch_tokens=160, kv_cache_mb=megabytes)
    policies = [word + " good" * 160 for word in ("yes", "no", "good")]
    bodies = [{"instruction": each, "query": "", "texts": ["the"]} for each in policies * 2]
    gate.let_go(3)
    for body in bodies[:3]:
        server.post("/rerank", **body)
    gate.calls.clear()
    before = server.metric("amx_kv_cache_hit_tokens_total", model="reranker")
    bodies = [body | {"texts": [f"bad {n}"]} for n, body in enumerate(bodies)]
    connections = send_in_order(server, gate, "/rerank", bodies)
    gate.let_go()
    plain = amx.Reranker(folders["reranker"], kv_cache_mb=0)
    assert [receive(each).body[0]["score"] for each in connections] == [
        plain.score("", body["texts"], body["instruction"])[0] for body in bodies
    ]
    assert sizes(gate) == expected_sizes
    hits = server.metric("amx_kv_cache_hit_tokens_total", model="reranker") - before
    assert hits > 6 * 160 if megabytes else hits == 0
    assert 0 <= server.metric("amx_kv_cache_bytes") <= megabytes * 2**20


def test_requests_with_the_same_labels_share_a_batch_and_labels_count_as_tokens(held):
    server, gate = held("generator", batch_tokens=64)
    few, many = ["yes", "no"], ["yes", "#" * 30]
    bodies = [{"inputs": "good", "labels": labels} for labels in (few, few, few[::-1], few)]
    connections = send_in_order(server, gate, "/predict", bodies)
    gate.let_go()
    assert [receive(each).status for each in connections] == [200] * 4
    server.post("/predict", inputs=[["good"]] * 5, labels=many)
    assert sizes(gate) == [1, 2, 1, 2, 2, 1]


def test_the_work_of_a_client_that_has_left_is_dropped(held):
    server, gate = held("embedder", batch_tokens=128)
    bodies = [{"inputs": MANY}, {"inputs": "good"}, {"inputs": "bad"}]
    running, waiting, staying = send_in_order(server, gate, "/embed", bodies)
    running.close()
    waiting.close()
    wait_until(lambda: server.metric("amx_requests_total", status="499") == 2)
    gate.let_go()
    assert receive(staying).status == 200
    assert sizes(gate)[1:] == [1]
    assert server.metric("amx_queued_tokens") == 0


@pytest.mark.parametrize(("fault", "status"), [(RunError("It broke"), 424), (KeyError("bad"), 500)])
def test_a_request_that_fails_takes_no_other_with_it(held, monkeypatch, caplog, fault, status):
    server, gate = held("embedder")
    model = server.service.models[0].model
    run = model.run

    def failing(rows, *others):
        if any(without_scopes(row.ids[:1]) == token_ids(["bad"]) for row in rows):
            raise fault
        return run(rows, *others)

    monkeypatch.setattr(model, "run", failing)
    bodies = [{"inputs": text} for text in ("yes", "good", "bad", "no")]
    connections = send_in_order(server, gate, "/embed", bodies)
    gate.let_go()
    assert [receive(each).status for each in connections] == [200, 200, status, 200]
    assert sizes(gate) == [1, 3, 1, 1, 1]
    assert caplog.text
    assert "'bad'" not in caplog.text


@pytest.mark.parametrize("limit", [{"max_requests": 2}, {"max_queued_tokens": 5}])
def test_a_full_server_refuses_at_once_and_recovers(held, limit):
    server, gate = held("embedder", **limit)
    accepted = send_in_order(server, gate, "/embed", [{"inputs": "good"}] * 2)
    refusal = server.ask("/embed", {"inputs": "good"})
    assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1")
    assert refusal.body["error_type"] == "Overloaded"
    assert next(iter(limit)) in refusal.body["error"]
    assert server.ask("/health").status == 200
    gate.let_go()
    assert [receive(each).status for each in accepted] == [200, 200]
    assert server.ask("/embed", {"inputs": "good"}).status == 200
