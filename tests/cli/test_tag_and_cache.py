import csv
import json
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.stored.cache import cache_folder
from onnxruntime_ep_amx.tasks import tag
from tests.support.checkpoints import make_checkpoint, make_tagger

TEXTS = ["the movie was good", "", "🎉 bad, yes no " * 300]


@pytest.fixture
def checkpoint(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return make_tagger("tagger", ["O", "B-X", "I-X"])


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_every_row_gets_the_entities_of_the_class(cli, checkpoint, output):
    cli("tag", checkpoint, "--input", "in.jsonl", "-o", output)
    if output == "out.parquet":
        cells = pq.read_table(output)["entities"].to_pylist()
    elif output == "out.csv":
        lines = Path(output).read_text().splitlines()
        cells = [json.loads(row["entities"] or "null") for row in csv.DictReader(lines)]
    else:
        cells = [json.loads(line)["entities"] for line in Path(output).read_text().splitlines()]
    short, _, long = amx.TokenClassifier(checkpoint).predict(TEXTS)
    assert long[-1].start > 3000
    assert cells[1] is None
    for cell, entities in ((cells[0], short), (cells[2], long)):
        assert cell == [pytest.approx(asdict(entity), abs=1e-7) for entity in entities]


def test_texts_may_be_arguments(cli, checkpoint):
    (entities,) = amx.TokenClassifier(checkpoint).predict(TEXTS[2])
    row = json.loads(cli("tag", checkpoint, TEXTS[2], "--output-format", "jsonl").out)
    assert [each["end"] for each in row["entities"]] == [each.end for each in entities]


def test_verify_compares_every_token_of_every_window(cli, checkpoint, monkeypatch):
    cli("export", checkpoint, "-o", "out", "--no-fuse", "--label-names", "O,B-Y,I-Y")
    flags = ["--input", "in.jsonl", "--tolerance", 1e-5]
    assert "100.00% of rows" in cli("verify", "out", *flags).out
    other = make_checkpoint("other", "bert", "tag", seed=1)
    failed = cli("verify", "out", *flags, "--checkpoint", other, status=1)
    assert "past the tolerance" in failed.err

    find = tag.find_entities
    monkeypatch.setattr(tag, "find_entities", lambda *a: [replace(e, end=0) for e in find(*a)])
    assert "100.00% of rows" not in cli("verify", "out", *flags).out


def test_the_cache_is_listed_and_cleared(cli, checkpoint):
    assert "0 models" in cli("cache").err
    other = make_checkpoint("other", "bert")
    cli("tag", checkpoint, "good")
    cli("classify", other, "good")
    assert "2 models" in cli("cache").err
    assert "classify" in cli("cache", other).out
    assert "not in the cache" in cli("cache", "unknown", "--clear", status=1).err

    assert "Deleted 1 model," in cli("cache", other, "--clear").err
    assert "1 model," in cli("cache").err
    next(cache_folder().glob("*/cached.json")).unlink()
    cli("cache", "--clear")
    assert not [path for path in cache_folder().iterdir() if path.is_dir()]
    assert (checkpoint / "model.safetensors").exists()
