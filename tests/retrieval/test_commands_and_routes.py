"""The commands and the server give what the classes give."""

import csv
import json
import pickle
import shlex
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import edit_config
from tests.support.pages import snippets
from tests.support.retrievers import SETTINGS, TEXTS

FILLED = [text for text in TEXTS if text]


@pytest.fixture
def table(cli):
    rows = ({"text": text, "query": TEXTS[index % 2]} for index, text in enumerate(TEXTS))
    Path("in.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return "in.jsonl"


def column(path, name):
    if path.endswith("parquet"):
        return pq.read_table(path)[name].to_pylist()
    if path.endswith("jsonl"):
        return [json.loads(line)[name] for line in Path(path).read_text().splitlines()]
    if path.endswith("xlsx"):
        header, *rows = openpyxl.load_workbook(path).active.values
    else:
        header, *rows = csv.reader(Path(path).read_text().splitlines())
    return [json.loads(row[header.index(name)] or "null") for row in rows]


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert np.array_equal(np.array(one, other.dtype), other)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", "out.xlsx"])
def test_a_job_writes_every_number(cli, table, routed, colbert, output):
    def written(model, *flags, name):
        cli("embed", model, "--input", table, "-o", output, *flags)
        cells = column(output, name)
        assert cells.pop(TEXTS.index("")) is None
        return cells

    vectors = amx.SparseEmbedder(routed).encode(FILLED, max_active_dims=9)
    assert_same(written(routed, "--max-active-dims", 9, name="values"), [v for _, v in vectors])
    assert_same(filter(None, column(output, "indices")), [it.indices for it in vectors])
    Path(output).unlink()
    queries = amx.MultiVectorEmbedder(colbert).encode_query(FILLED)
    assert_same(written(colbert, "--prompt-name", "query", name="embeddings"), queries)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_a_job_writes_a_sparse_vector_that_is_empty(cli, routed, output):
    routed = shutil.copytree(routed, "unprompted")
    edit_config(Path(routed), SETTINGS, prompts={"query": ""})
    Path("in.txt").write_text("good\n\u200b\n")  # The tokenizer drops a space of no width.
    cli("embed", routed, "--input", "in.txt", "-o", output, "--prompt-name", "query")
    assert [len(cell) for cell in column(output, "values")] == [1, 0]


def test_a_job_reranks_each_row_against_its_own_query(cli, table, colbert):
    reranker = pickle.loads(pickle.dumps(amx.Reranker(colbert)))
    cli("rerank", colbert, "--input", table, "--column", "text", "-o", "out.parquet")
    assert column("out.parquet", "score") == [
        reranker.score(TEXTS[index % 2], text)[0] if text else None
        for index, text in enumerate(TEXTS)
    ]


@pytest.mark.parametrize("role", [(), ("--prompt-name", "query")])
def test_verify_compares_with_the_library(cli, table, routed, colbert, role):
    for model, name in ((routed, "SparseEncoder"), (colbert, "MultiVectorEncoder")):
        assert f"{name}, in fp32" in cli("verify", model, "--input", table, *role).out
    failed = cli("verify", colbert, "--input", table, "--tolerance", 1e-7, *role, status=1)
    assert "Scores differ" in failed.err


def test_embed_sparse(retrieving, routed):
    embedder = amx.SparseEmbedder(routed)
    for path, fields, expected in (
        ("/embed_sparse", {}, embedder.encode(TEXTS)),
        ("/embed_sparse", {"prompt_name": "query"}, embedder.encode_query(TEXTS)),
        ("/", {}, embedder.encode(TEXTS)),
    ):
        reply = retrieving.post(path, inputs=TEXTS, **fields)
        for key, arrays in zip(("index", "value"), zip(*expected, strict=True), strict=True):
            assert_same([[it[key] for it in values] for values in reply], arrays)


def test_embed_all(retrieving, colbert):
    embedder = amx.MultiVectorEmbedder(colbert)
    assert_same(retrieving.post("/embed_all", inputs=TEXTS), embedder.encode_document(TEXTS))
    query = {"inputs": TEXTS[-1], "prompt_name": "query"}
    assert_same(retrieving.post("/embed_all", **query), embedder.encode_query(TEXTS[-1]))
    refused = retrieving.ask("/embed_all", query | {"truncate": False})
    assert "more than 12 tokens" in refused.body["error"]


def test_rerank_gives_scores_from_0_to_1(retrieving, colbert):
    expected = amx.Reranker(colbert).score(TEXTS[0], TEXTS)
    for is_raw, tokens in ((True, 1), (False, 12)):
        ranks = retrieving.post("/rerank", query=TEXTS[0], texts=TEXTS, raw_scores=is_raw)
        assert [rank["index"] for rank in ranks] == np.argsort(-expected).tolist()
        assert np.allclose([rank["score"] * tokens for rank in ranks], np.sort(expected)[::-1])
    assert retrieving.ask("/rerank", {"query": ["a"], "texts": ["b"]}).status == 422


def test_the_examples_of_the_manual(cli, routed, colbert, capsys):
    shutil.copytree(routed, "naver/splade-v3")
    shutil.copytree(colbert, "colbert-ir/colbertv2.0")
    Path("passages.csv").write_text("text\ngood\n")
    (_, code), (_, commands), *_ = snippets("docs/retrieval.md")
    exec(code, names := {})
    assert len(capsys.readouterr().out.split()) == len(names["scores"]) == 2
    *_, reranked = (cli(*shlex.split(line)[1:]).out for line in commands.splitlines())
    assert float(reranked.split()[-1]) == pytest.approx(names["scores"][0])
