"""/tokenize, /decode and ids as inputs, against the tokenizers library, which TEI calls."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.text.tokenizing import TextTokenizer
from tests.serving.servers import listening
from tests.support.declaring import make_bert, save_embedder

TEXTS = ["the movie was good", "Café 語 😀, neutral", "", " é😀 the movie was good" * 2000]


@pytest.fixture(scope="module", params=["byte pairs", "word pieces"])
def folder(request, folders, tmp_path_factory):
    if request.param == "byte pairs":
        return folders["embedder"]
    root = tmp_path_factory.mktemp("word_pieces")
    save_embedder(root / "checkpoint", make_bert(root / "base"), prompts={"query": "query: "})
    return amx.export_model(root / "checkpoint", root / "out")


@pytest.fixture(scope="module")
def server(folder):
    with listening(amx.create_app(folder, threads=1)) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


@pytest.mark.parametrize("is_framed", [True, False])
def test_tokenize_counts_bytes(server, tokenizer, is_framed):
    reply = server.post("/tokenize", inputs=TEXTS, add_special_tokens=is_framed)
    for text, tokens in zip(TEXTS, reply, strict=True):
        found = tokenizer.encode(text, add_special_tokens=is_framed)
        bytes_before = np.cumsum([0, *(len(character.encode()) for character in text)]).tolist()
        expected = [
            (id, spelling, True, None, None)
            if is_special
            else (id, text[start:end], False, bytes_before[start], bytes_before[end])
            for id, spelling, is_special, (start, end) in zip(
                found.ids, found.tokens, found.special_tokens_mask, found.offsets, strict=True
            )
        ]
        names = ("id", "text", "special", "start", "stop")
        assert tokens == [dict(zip(names, each, strict=True)) for each in expected]


@pytest.mark.parametrize("folder", ["word pieces"], indirect=True)
def test_tokenize_puts_a_named_prompt_first(server):
    prompted = server.post("/tokenize", inputs="good", prompt_name="query")
    assert prompted == server.post("/tokenize", inputs="query: good")
    assert server.ask("/tokenize", {"inputs": "good", "prompt_name": "other"}).status == 422


@pytest.mark.parametrize("limit", [{"max_queued_tokens": 10_000}, {"max_queued_bytes": 12 << 20}])
def test_tokenize_reads_no_further_than_the_limits_allow(start, folders, monkeypatch, limit):
    read, stretches = [], TextTokenizer.stretches

    def noted(*arguments):
        for stretch in stretches(*arguments):
            read.append(len(stretch.ids))
            yield stretch

    monkeypatch.setattr(TextTokenizer, "stretches", noted)
    server = start(folders["embedder"], **limit)
    reply = server.ask("/tokenize", {"inputs": "good " * 800_000})
    assert (reply.status, next(iter(limit)) in reply.body["error"]) == (413, True)
    assert 0 < sum(read) < 80_000


@pytest.mark.parametrize("skips", [True, False])
def test_decode(server, tokenizer, skips):
    rows = [tokenizer.encode(text).ids for text in TEXTS[:3]] + [[]]
    expected = tokenizer.decode_batch(rows, skip_special_tokens=skips)
    options = {} if skips else {"skip_special_tokens": False}
    assert server.post("/decode", ids=rows, **options) == expected
    assert server.post("/decode", ids=rows[0], **options) == expected[:1]
    for ids in ([5, 10**6], [-1], [2**40], [5, 0.5], [[5], 5], ["a"]):
        assert server.ask("/decode", {"ids": ids}).status == 422


def test_embed_takes_the_models_own_ids(server, tokenizer):
    ids, expected = tokenizer.encode(TEXTS[0]).ids, server.post("/embed", inputs=TEXTS[0])
    assert server.post("/embed", inputs=ids) == expected
    assert server.post("/embed", inputs=[ids, TEXTS[0]]) == expected * 2
    reply = server.ask("/embed", {"inputs": ids + ids})  # No text has a special token inside.
    assert (reply.status, reply.body["error"][:21]) == (422, "The token ids are not")
