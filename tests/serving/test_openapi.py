"""/openapi.json tells the truth: about every route, what it takes, and what it gives."""

import re

import pytest
from jsonschema import Draft202012Validator

from tests.retrieval.conftest import colbert, masked, retrieving, routed  # noqa: F401

MESSAGES = [{"role": "user", "content": "good"}]
RERANK = {"query": "a", "documents": ["b", {"text": "c"}], "return_documents": True}
EMBED = {"texts": ["a"], "input_type": "search_query", "truncate": "END"}
BODIES = {
    "/": [{"inputs": "a"}, {"query": "a", "texts": ["b"]}, {"inputs": "a", "model": "tagger"}],
    "/invocations": [{"inputs": "a", "model": "classifier", "parameters": {"top_k": 1}}],
    "/embed": [{"inputs": ["a", "b"], "normalize": None, "user": 5, "cache_salt": "a"}],
    "/embed_sparse": [{"inputs": "a", "prompt_name": "query"}],
    "/embed_all": [{"inputs": ["a"]}],
    "/similarity": [{"inputs": {"source_sentence": "a", "sentences": ["b"]}}],
    "/predict": [{"inputs": ["a", MESSAGES]}, {"inputs": [["a"]], "labels": ["a", "b"]}],
    "/rerank": [{"query": "a", "texts": ["b"], "return_text": True}, RERANK],
    "/tag": [{"inputs": "the movie was good", "aggregation_strategy": "first"}, {"inputs": ["a"]}],
    "/answer": [{"inputs": {"question": "a", "context": it}, "top_k": 1} for it in ("b", ["b"])],
    "/tokenize": [{"inputs": "a"}],
    "/decode": [{"ids": [5]}, {"ids": [[5]]}],
    "/embeddings": [{"input": "a"}],
    "/v1/embeddings": [{"input": ["a"], "encoding_format": "base64"}],
    "/v1/chat/completions": [{"messages": MESSAGES, "max_tokens": 2, "logprobs": True}],
    "/v1/completions": [{"prompt": "a", "logprobs": 1}, {"prompt": ["a"]}],
    "/v1/embed": [EMBED],
    "/v2/embed": [EMBED | {"embedding_types": ["float", "int8", "base64"]}],
    "/v1/rerank": [RERANK],
    "/v2/rerank": [RERANK],
}


@pytest.fixture(scope="module")
def document(server):
    document = server.ask("/openapi.json").body
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
        for field in schema["properties"].values():
            assert "default" not in field or Draft202012Validator(field).is_valid(field["default"])
        schema.setdefault("additionalProperties", False)  # So that a reply holds nothing untold.
    return document


def validator(document, part):
    schema = part["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": document["components"]})


def test_it_has_every_route(server, document):
    listed = re.findall(r"(GET|POST) ([^,]+)", server.ask("/unknown").body["error"])
    paths = document["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == set(listed)
    assert {path for path in paths if "post" in paths[path]} == BODIES.keys()


@pytest.mark.parametrize("path", BODIES)
def test_requests_replies_and_errors_are_as_described(server, document, path, request):
    server = request.getfixturevalue("retrieving") if path.startswith("/embed_") else server
    operation = document["paths"][path]["post"]
    taken = validator(document, operation["requestBody"])
    for body in BODIES[path]:
        taken.validate(body)
        validator(document, operation["responses"]["200"]).validate(server.post(path, **body))
        for bad in ({}, body | {"unknown": 1}, body | {"model": 5}, body | {next(iter(body)): 5}):
            assert not taken.is_valid(bad) or (not bad and path.endswith("/embed"))
            reply = server.ask(path, bad)
            assert reply.status in (400, 422)
            validator(document, operation["responses"]["default"]).validate(reply.body)


def test_what_is_got_is_as_described_and_needs_a_key_where_it_says(start, folders, document):
    server = start([f"{name}={folders[name]}" for name in ("embedder", "tagger")], api_key="key")
    for path, operations in document["paths"].items():
        if operation := operations.get("get"):
            path, described = path.format(id="tagger"), operation["responses"]["200"]
            assert server.ask(path).status == (401 if operation["security"] else 200)
            reply = server.ask(path, None, {"Authorization": "Bearer key"})
            assert reply.headers.get_content_type() in described["content"]
            if path != "/metrics":
                validator(document, described).validate(reply.body)
