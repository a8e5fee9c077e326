"""Which model a request gets, and at which revision."""

import openai
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.sessions import warn_once
from tests.support.checkpoints import declare_mean_pooling, make_checkpoint
from tests.tasks.hub import serving


def test_an_unknown_name_gets_the_only_model_of_the_task(server, caplog):
    warn_once.cache_clear()
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path, body, name in (
        ("/v1/embeddings", {"model": "text-embedding-ada-002", "input": "a"}, "embedder"),
        ("/v1/chat/completions", {"model": "gpt-4o", **chat}, "generator"),
        # The classifier, which comes first, could rerank too.
        ("/v2/rerank", {"model": "rerank-v3.5", "query": "a", "documents": ["b"]}, "reranker"),
    ):
        assert server.post(path, **body)["model"] == server.post(path, **body)["model"] == name
        assert caplog.text.count(f"gets the only one for it, {name}") == 1


def test_among_several_of_a_task_a_name_must_be_right(start, folders):
    server = start([f"{name}={folders['embedder']}" for name in ("one", "org/other")])
    assert server.post("/v1/embeddings", input="a")["model"] == "one"
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        assert client.embeddings.create(model="org/other", input="a").model == "org/other"
        assert client.models.retrieve("org/other") == client.models.list().data[1]
        for ask in (
            lambda: client.embeddings.create(model="text-embedding-3-small", input="a"),
            lambda: client.models.retrieve("other"),
        ):
            with pytest.raises(openai.NotFoundError, match=r"one \(embed\)") as refusal:
                ask()
            assert refusal.value.code == "model_not_found"


def test_a_model_is_served_at_the_revision_asked_for(start, folders, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving(monkeypatch, tmp_path / "hub") as hub:
        commits = []
        for seed in range(2):
            checkpoint = make_checkpoint(tmp_path / str(seed), "bert", "none", seed=seed)
            declare_mean_pooling(checkpoint)
            commits.append(hub.push("org/model", checkpoint))
        several = start([f"embed:org/model@{commits[0]}", "new=org/model@main"])
        lone = start("org/model", revision=commits[0])
    served = {it["model_id"]: it["model_sha"] for it in several.ask("/info").body["models"]}
    assert served == {"org/model": commits[0], "new": commits[1]}
    old, new = (several.post("/embed", inputs="good", model=name) for name in served)
    assert lone.post("/embed", inputs="good") == old != new

    for models, revision, message in (
        ([folders["embedder"], folders["reranker"]], "main", "write MODEL@REVISION"),
        ("org/model@main", "main", "names its revision already"),
        ("org/model@", None, "neither a folder nor"),
        (f"{folders['embedder']}@main", None, "revision"),
    ):
        with pytest.raises(ValueError, match=message):
            amx.create_app(models, revision=revision)


def test_a_folder_may_have_an_at_sign_in_its_name(start, folders, tmp_path):
    (tmp_path / "model@2").symlink_to(folders["embedder"])
    assert start(str(tmp_path / "model@2")).ask("/info").status == 200
