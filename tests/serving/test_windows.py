import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.tasks.base import rounds
from tests.serving.servers import wait_until

TEXTS = ["the movie was good, no? " * 200, "", "bad Review " * 50]


def test_a_request_holds_the_tokens_of_one_round(start, folders, monkeypatch):
    expected = amx.TokenClassifier(folders["tagger"]).predict(TEXTS)
    monkeypatch.setattr(rounds, "_ROUND_TOKENS", 100)
    server = start(folders["tagger"], max_queued_tokens=150)
    found = server.post("/tag", inputs=TEXTS)
    assert len(found[0]) > 100
    assert [[(it["entity_group"], it["start"], it["end"]) for it in each] for each in found] == [
        [(it.label, it.start, it.end) for it in each] for each in expected
    ]
    wait_until(lambda: server.service.queued_tokens == server.service.queued_bytes == 0)


def test_a_question_that_is_cut_is_reported(start, folders, capsys):
    server = start(folders["answerer"])
    reply = server.ask("/answer", {"inputs": {"question": TEXTS[0], "context": TEXTS}})
    assert (len(reply.body), reply.headers["X-Truncated-Texts"]) == (3, "3")
    assert "cut 3 of a request's texts to 15 tokens" in capsys.readouterr().err
    wait_until(lambda: server.service.queued_tokens == server.service.queued_bytes == 0)
