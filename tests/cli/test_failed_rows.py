"""A row that fails says why, and costs a job no other row."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest

from onnxruntime_ep_amx.tasks.base.columns import ERROR_COLUMN, Column, Kind
from onnxruntime_ep_amx.tasks.embed import Embedder, EmbedTask

TEXTS = ["good movie", "early", "", "late", "bad movie"]
RESULTS = ["embedding", "first", "start", "words"]


class FallibleTask(EmbedTask):
    """One text fails as it is encoded, and one once it has run."""

    def encode(self, inputs, options, query=None):
        inputs = list(inputs)
        return [
            row._replace(text=text, error="too early" * (text == "early"))
            for row, (text,) in zip(super().encode(inputs, options), inputs, strict=True)
        ]

    def rounds(self, inputs, options, usage):
        usage.errors |= {at: "too late" for at, row in enumerate(inputs) if row.text == "late"}
        return (yield from super().rounds(inputs, options, usage))

    def columns(self, options):
        fields = ("start", Kind.OFFSET), ("score", Kind.SCORE)
        words = [{"start": 0, "score": 0.5}]
        return [
            *super().columns(options),
            Column("first", Kind.SCORE, lambda done: done.results[:, 0]),
            Column("start", Kind.OFFSET, lambda done: [1] * len(done.inputs)),
            Column("words", Kind.RECORDS, lambda done: [words] * len(done.inputs), fields),
            ERROR_COLUMN,
        ]


@pytest.fixture
def folder(exported, monkeypatch):
    monkeypatch.setattr(Embedder, "TASK", FallibleTask)
    return exported("embedder").folder


def rows_of(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".xlsx":
        names, *rows = openpyxl.load_workbook(path).active.values
        return [dict(zip(names, row, strict=True)) for row in rows]
    with path.open() as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return [{key: cell or None for key, cell in row.items()} for row in csv.DictReader(file)]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_the_other_rows_are_as_they_would_be_alone(cli, folder, suffix):
    def job(name, texts):
        lines = (json.dumps({"id": text or "none", "text": text}) + "\n" for text in texts)
        Path(f"{name}.ndjson").write_text("".join(lines))
        said = cli("embed", folder, "--input", f"{name}.ndjson", "-o", f"{name}.{suffix}").err
        return rows_of(Path(f"{name}.{suffix}")), said

    rows, said = job("all", TEXTS)
    assert [row["error"] for row in rows] == [None, "too early", None, "too late", None]
    assert all(row[name] is None for row in rows[1:4] for name in RESULTS)
    assert [rows[0], rows[4]] == job("good", [TEXTS[0], TEXTS[4]])[0]
    assert job("bad", ["early"])[0] == [rows[1]]
    assert "line 4 of all.ndjson: too late" in said and "an error for a result: 2" in said


def test_a_batch_of_ray_gets_the_column(folder):
    added = Embedder(folder)({"text": ["late", "good movie"]})
    assert added["error"].tolist() == ["too late", None]
