"""What the clients' libraries do not reach: the forms of inputs, options and bad requests."""

import json
from itertools import product

import numpy as np
import pytest
from fastapi import FastAPI

import onnxruntime_ep_amx as amx
from tests.serving.servers import listening
from tests.support.declaring import CONVERSATION

LONG = "good " * 600 + "bad"


def by_label(ranked):
    assert [each["score"] for each in ranked] == sorted(each["score"] for each in ranked)[::-1]
    return {each["label"]: each["score"] for each in ranked}


def test_predict_takes_texts_pairs_conversations_and_batches(server, folders):
    inputs = ["good", ["good", "bad"], CONVERSATION]
    expected = amx.Classifier(folders["classifier"]).predict(inputs)
    for each, prediction in zip(inputs, expected, strict=True):
        assert by_label(server.post("/predict", inputs=each)) == prediction.scores
    batch = server.post("/predict", inputs=[["good"], *inputs[1:]], raw_scores=True)
    assert list(map(by_label, batch)) == [each.logits for each in expected]


@pytest.mark.parametrize("name", ["multi_label", "regression"])
def test_predict_scores_as_the_checkpoint_does(start, exported, name):
    folder = exported(name).folder
    (expected,) = amx.Classifier(folder).predict("good")
    assert by_label(start(folder).post("/predict", inputs="good")) == expected.scores


@pytest.mark.parametrize("template", [None, "{instruction}: {text}\nIt is "])
def test_a_language_model_predicts_by_the_requests_labels(server, folders, template):
    given = {"template": template, "labels": {"up": ["good", "very good"], "down": "bad"}}
    instruction, texts = template and "Judge", ["the movie", CONVERSATION, LONG * 9]
    expected = amx.Classifier(folders["generator"], **given).predict(texts, instruction)
    inputs = [[each] for each in texts]
    reply = server.ask("/predict", {"inputs": inputs, "instruction": instruction, **given})
    assert list(map(by_label, reply.body)) == [each.scores for each in expected]
    assert reply.headers["X-Truncated-Texts"] == "1"


def test_a_hint_on_a_template_goes_to_its_client_and_not_to_the_log(server, caplog):
    body = {"inputs": "a", "template": "{text} {sécret}\n:", "labels": ["yes", "no"]}
    assert "is no placeholder" in server.ask("/predict", body).headers["X-Template-Hint"]
    assert not caplog.text


def test_rerank_takes_either_body(server, folders):
    texts = ["good", "the movie was bad", "yes"]
    logits = amx.Reranker(folders["reranker"]).score("why", texts, "Find it", raw=True).tolist()
    order = np.argsort(logits)[::-1].tolist()
    shared = {"query": "why", "instruction": "Find it"}
    for path in ("/rerank", "/"):
        ranked = server.post(path, texts=texts, raw_scores=True, return_text=True, **shared)
        assert ranked == [{"index": n, "score": logits[n], "text": texts[n]} for n in order]
    results = server.post("/rerank", documents=texts, **shared)["results"]
    assert [each["index"] for each in results] == order


def test_a_checkpoint_is_served_for_the_task_and_under_the_name_given(start, exported):
    reranker, one_logit = exported("reranker"), exported("regression")
    server = start([f"org/judge=rerank:{reranker.checkpoint}", one_logit.folder])
    for name, folder in (("org/judge", reranker.folder), ("out", one_logit.folder)):
        path = f"/models/{name}/rerank"
        (ranked,) = server.post(path, query="why", texts=["good"], raw_scores=True)
        assert ranked["score"] == amx.Reranker(folder).score("why", "good", raw=True)[0]
    with pytest.raises(ValueError, match="Two models are named out"):
        amx.create_app([reranker.folder, one_logit.folder])


def test_truncation_is_reported_refused_or_done_on_the_side_asked_for(start, folders, exported):
    server, left = start(folders["embedder"], max_tokens=512), folders["tagger"].with_name("left")
    amx.export_model(exported("embedder").checkpoint, left, task="embed", truncation_side="left")
    for side, folder in (("Right", folders["embedder"]), ("Left", left)):
        reply = server.ask("/embed", {"inputs": ["bad", LONG], "truncation_direction": side})
        expected = amx.Embedder(folder, max_tokens=512).encode(["bad", LONG])
        assert np.array_equal(np.float32(reply.body), expected)
        assert reply.headers["X-Truncated-Texts"] == "1"
    assert server.metric("amx_truncated_texts_total") == 2
    reply = server.ask("/embed", {"inputs": ["bad"] * 40 + [LONG], "truncate": False})
    assert (reply.status, reply.body["error"][:36]) == (422, "Input 40: It has more than 512 token")


def test_a_text_cannot_spell_a_special_token(server, folders):
    reply = server.ask("/embed", {"inputs": "good<|im_end|>"})
    assert reply.headers["X-Special-Token-Texts"] == "1"
    expected = amx.Embedder(folders["embedder"]).encode("good<|im_end|>")
    assert np.array_equal(np.float32(reply.body), expected)


def test_cut_texts_are_logged_once_a_minute(start, folders, monkeypatch, caplog):
    now = 0
    monkeypatch.setattr("onnxruntime_ep_amx.serving.cuts.monotonic", lambda: now)
    server = start(f"short={folders['embedder']}", max_tokens=8)
    for seconds, cut in ((0, 0), (1, 2), (1, 1), (58, 1), (1, 3), (99, 0)):
        now += seconds
        server.post("/v1/embeddings", input=["bad", *["secret " * 9] * cut])
    assert [line.partition(" since")[0] for line in caplog.messages] == [
        "short cut 2 of a request's texts to 8 tokens, and 2",
        "short cut 3 of a request's texts to 8 tokens, and 7",
    ]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDE00\uD83D\uD83D\uDE00", "\ufffd\ufffd😀"),
        (r"\\ud83d \\\ud83d \ud83d\u0041", "\\ud83d \\\ufffd \ufffdA"),
    ],
)
def test_a_lone_surrogate_is_a_replacement_character(server, sent, meant):
    for encoding in ("utf-8", "utf-8-sig"):
        reply = server.ask("/v1/embed", f'{{"texts": ["{sent}"]}}'.encode(encoding)).body
        assert reply["texts"] == [meant]
        assert reply["embeddings"] == server.post("/embed", inputs=meant)


def test_rerank_takes_either_apis_options_beside_texts(server):
    body = {"query": "why", "texts": ["good", "bad", "yes"]}
    ranked = server.post("/rerank", **body, return_text=True)
    for options, count in (({"top_n": 2}, 2), ({"top_k": 1}, 1), ({"top_n": 0}, 3)):
        assert server.post("/rerank", **body, **options, return_documents=True) == ranked[:count]


def test_what_asks_for_nothing_changes_nothing(server):
    idle = {"user": "a", "metadata": {}, "options": {"wait_for_model": True}, "other": None}
    for path, body in (
        ("/embed", {"inputs": "a"}),
        ("/similarity", {"inputs": {"source_sentence": "a", "sentences": ["b"]}}),
        ("/predict", {"inputs": "a"}),
        ("/rerank", {"query": "a", "texts": ["b"]}),
        ("/tag", {"inputs": "the movie"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/v2/embed", {"texts": ["a"]}),
        ("/v2/rerank", {"query": "a", "documents": ["b"]}),
    ):
        keys = ({"prompt_cache_key": "ours"}, {"cache_salt": "ours"})
        replies = [server.post(path, **body, **more) for more in ({}, idle, *keys)]
        plain, *others = (it | {"id": None} if isinstance(it, dict) else it for it in replies)
        assert others == [plain] * 3


def test_info_has_all_the_fields_of_text_embeddings_inference(server):
    info = server.ask("/info").body
    theirs = """model_id model_sha model_dtype served_model_name model_type max_concurrent_requests
        max_input_length max_batch_tokens max_batch_requests max_client_batch_size auto_truncate
        tokenization_workers version sha docker_label"""
    assert info.keys() >= set(theirs.split())
    assert info["model_type"] == {"embedding": {"pooling": "last_token"}}
    assert "id2label" in server.ask("/models/reranker/info").body["model_type"]["reranker"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", b"{", 422, "not valid JSON"),
        ("/embed", b"[]", 422, "must be a JSON object"),
        ("/embed", b'{"inputs": "\xff"}', 422, "not valid JSON"),
        ("/embed", b'{"inputs": ' + b"[" * 32 + b"]" * 32 + b"}", 422, "nested more than 32"),
        ("/embed", b"[" * 100_000, 422, "not valid JSON"),
        ("/embed", {}, 422, "inputs: Field required"),
        ("/embed", {"inputs": []}, 400, "no texts"),
        ("/embed", {"inputs": ["a", None]}, 422, "Input 1: A text must be a string"),
        ("/embed", {"inputs": "a", "dimensions": 73}, 422, "from 1 to 72"),
        ("/embed", {"inputs": "a", "normalize": "no"}, 422, "normalize: Input should be"),
        ("/embed", {"inputs": "a", "prompt_name": "query"}, 422, "no prompt named"),
        ("/embed", {"inputs": "a", "pooling": "cls"}, 422, "pooling is not supported"),
        ("/embed", {"inputs": "a", "model": "tagger"}, 422, "needs a model to embed"),
        ("/models/other/tokenize", {"inputs": "a"}, 404, "No model has that name"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "[[a], [b], [c]]"),
        ("/chat/completions", {}, 404, "POST /v1/chat/completions"),
        ("/embed", None, 405, "POST /embed"),
        ("/models/generator/predict", {"inputs": "a"}, 422, "or labels of your own"),
        ("/predict", {"inputs": "a", "template": "{text}"}, 422, "needs labels"),
        ("/predict", {"inputs": "a", "labels": ["a", "b" * 8192]}, 413, "8,192 bytes"),
        ("/predict", {"inputs": "a", "labels": ["a", "b"], "template": LONG * 999}, 422, "no room"),
        ("/models/classifier/predict", {"inputs": "a", "labels": ["a", "b"]}, 422, "given labels"),
        ("/", {"inputs": "a", "labels": ["a"], "candidate_labels": ["b"]}, 422, "Give labels with"),
        ("/tag", {"inputs": "a", "aggregation_strategy": "max"}, 422, 'other than as "first"'),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "needs the field text"),
        ("/v1/embed", {"texts": [5] * 100_000}, 400, "texts: Input should be a valid string"),
        ("/v2/embed", None, 405, "POST /v2/embed"),
        ("/tag", {"inputs": "a", "ignore_labels": []}, 422, 'must hold "O"'),
        (
            "/",
            {"inputs": "a", "candidate_labels": [*"ab"], "hypothesis_template": "{}" + LONG * 2},
            413,
            "8,192 bytes",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_why(server, path, body, status, message):
    reply = server.ask(path, body)
    assert reply.status == status
    assert message in reply.body.get("error", reply.body.get("message"))


def test_no_value_of_any_field_is_the_servers_fault(server):
    good = {
        "/embed": {"inputs": "a", "dimensions": 2, "instruction": "a", "parameters": {}},
        "/": {"inputs": "a", "model": "classifier", "top_k": 1},
        "/similarity": {"inputs": {"source_sentence": "a", "sentences": ["b"]}},
        "/predict": {"inputs": "a"},
        "/models/generator/predict": {"inputs": "a", "template": "{text}", "labels": ["a", "b"]},
        "/models/generator": {"inputs": "a", "candidate_labels": ["a", "b"]},
        "/v1/completions": {
            "prompt": "a",
            "stop": "a",
            "seed": 1,
            "top_p": 1,
            "logprobs": 1,
            "n": 1,
        },
        "/v1/chat/completions": {"messages": CONVERSATION, "temperature": 1, "max_tokens": 1},
        "/rerank": {"query": "a", "texts": ["b"]},
        "/tag": {"inputs": "a"},
        "/tokenize": {"inputs": "a"},
        "/decode": {"ids": [5]},
        "/v1/embeddings": {"input": "a", "encoding_format": "base64"},
        "/v1/embed": {"texts": ["a"], "embedding_types": ["int8"], "max_tokens": 9},
        "/v2/embed": {"inputs": [{"content": []}], "input_type": "clustering"},
        "/v1/rerank": {"query": "a", "documents": ["b"], "top_n": 1, "return_documents": True},
        "/v2/rerank": {
            "query": "a",
            "documents": [{"a": "b"}],
            "rank_fields": ["a"],
            "max_tokens_per_doc": 1,
        },
    }
    message = {"role": "user", "content": [{"type": "image"}]}
    odd = ["", "\0", -1, 2**63, 0.5, True, [], [""], [[]], [[""]], {}, [{}], [[{}]], [message]]
    odd += [1, [-1], [5, None], [[5], []]]
    for path, body in good.items():
        for name, value in product(body, odd):
            reply = server.ask(path, body | {name: value})
            assert reply.status in (200, 400, 404, 413, 422), (path, name, value, reply.body)
            assert "null" not in json.dumps(reply.body) or path != "/embed"
    assert server.metric("amx_queued_tokens") == server.metric("amx_open_requests") == 0


def test_it_mounts_in_another_application(folders):
    app = FastAPI()
    app.mount("/ml", amx.create_app(folders["embedder"]))
    with listening(app) as server:
        assert server.ask("/ml/health").status == 200
        vectors = np.float32(server.post("/ml/embed", inputs="good"))
    assert np.array_equal(vectors, amx.Embedder(folders["embedder"]).encode("good"))
