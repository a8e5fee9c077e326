import csv
from pathlib import Path

import pytest

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import make_checkpoint
from tests.support.declaring import make_bert
from tests.support.families import FAMILIES

ROWS = [
    ["question", "context"],
    ["Was the movie good?", "=the movie was bad, yes"],
    ["Review?", ""],
    ["Sentiment?", " ".join(f"good {number}" for number in range(150))],
]


@pytest.fixture(autouse=True)
def input(cli):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(ROWS)


def test_every_row_gets_the_answer_of_the_class(cli):
    checkpoint = make_bert("spans", "span")
    cli("answer", checkpoint, "--input", "in.csv", "-o", "out.csv")
    short, empty, long = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert empty["answer"] == empty["score"] == ""
    for row, (question, context) in ((short, ROWS[1]), (long, ROWS[3])):
        (expected,) = amx.QuestionAnswerer(checkpoint).answer(question, context)
        assert row["context"][int(row["start"]) : int(row["end"])] == expected.text
        assert float(row["score"]) == pytest.approx(expected.score)
    assert cli("answer", checkpoint, "Was?", "good").out.split()[5:7] == ["good", "good"]


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_verify_compares_every_token_of_every_window(cli, family):
    is_bert = family == "bert"  # It has token types.
    checkpoint = make_bert("in", "span") if is_bert else FAMILIES[family].save(Path("in"), "span")
    cli("export", checkpoint, "-o", "out", "--max-tokens", 100)
    assert (
        "within the tolerance" in cli("verify", "out", "--input", "in.csv", "--tolerance", 1e-2).out
    )
    cli("export", checkpoint, "-o", "out", "--no-fuse")
    flags = ["--input", "in.csv", "--tolerance", 1e-5]
    assert "100.00% of rows" in cli("verify", "out", *flags).out
    other = make_checkpoint("other", "bert", "span", seed=1)
    cli("verify", "out", *flags, "--checkpoint", other, status=1)
