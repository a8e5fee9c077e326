"""Jobs whose rows are not the input's: those that chunk, those that redact, and --keep."""

import csv
import itertools
import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.jobs.writing import OutputFile
from tests.support.checkpoints import edit_tensors, make_tagger

OUTPUTS = ["out.csv", "out.jsonl", "out.parquet", "out.xlsx"]
DOCUMENTS = ["=The movie was good. " * 9, "", None, "bad", "bad", "yes no\n\n語 " * 12, " "]
SECRET = "Zebulon"


def write(name, **columns):
    table = pd.DataFrame(columns)
    if name.endswith("jsonl"):
        table.to_json(name, orient="records", lines=True)
    else:
        writers = {".csv": table.to_csv, ".parquet": table.to_parquet, ".xlsx": table.to_excel}
        writers[Path(name).suffix](name, index=False)


def read(name):
    if name.endswith("csv"):
        with Path(name).open(newline="") as file:
            return [{key: it or None for key, it in row.items()} for row in csv.DictReader(file)]
    if name.endswith("jsonl"):
        return [*map(json.loads, Path(name).read_text().splitlines())]
    if name.endswith("parquet"):
        return pq.read_table(name).to_pylist()
    table = pd.read_excel(name, dtype=object, engine="calamine")
    return table.replace({np.nan: None}).to_dict("records")


@pytest.fixture
def interrupt(monkeypatch):
    """Runs a job of one row a window, and stops it after `windows` of them."""
    monkeypatch.setattr("onnxruntime_ep_amx.jobs.scoring.Scoring.window_tokens", lambda _: 1)

    def run(job, *flags, windows):
        calls, append = itertools.count(), OutputFile.append

        def interrupting(*arguments):
            append(*arguments)
            if next(calls) == windows:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "append", interrupting)
            return job(*flags, status=130)

    return run


@pytest.fixture
def chunk(cli, exported):
    flags = ["embed", exported("embedder").folder, "--chunks", "--max-tokens", 24]
    return lambda *more, **expected: cli(*flags, *more, **expected)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Every word is a name to it."""
    folder = make_tagger(tmp_path_factory.mktemp("tagger"), ["O", "B-PER", "B-LOC"])
    edit_tensors(folder, lambda tensors: tensors["classifier.bias"][1].fill_(99))
    return amx.export_model(folder, folder.with_name("redactor"), max_tokens=64)


@pytest.fixture
def redact(cli, tagger):
    return lambda *flags, **expected: cli("tag", tagger, "--redact", *flags, **expected)


@pytest.mark.parametrize(
    "input, output", [*(("in.jsonl", it) for it in OUTPUTS), ("in.parquet", "out.parquet")]
)
def test_each_chunk_has_a_row_and_the_job_resumes(chunk, interrupt, exported, input, output):
    write(input, id=[*"abcdefg"], text=DOCUMENTS)
    flags = ["--input", input, "-o", output]
    interrupt(chunk, *flags, windows=4)
    assert "another overlap" in chunk(*flags, "--resume", "--overlap", 2, status=1).err
    chunk(*flags, "--resume")

    found = amx.Embedder(exported("embedder").folder).encode_chunks([*map(str, DOCUMENTS)], 24)
    rows = iter(read(output))
    assert len(found[0]) > 2
    for number, (id, text, chunks) in enumerate(zip("abcdefg", DOCUMENTS, found, strict=True), 1):
        if not (text and text.strip()):
            empty = dict.fromkeys(["row", "chunk", "start", "end", "embedding"])
            assert next(rows) == {"id": id, **empty}
            continue
        for (start, end, vector), row in zip(chunks, rows, strict=False):
            place = [int(row[key]) for key in ("row", "start", "end")]
            assert (row["id"], place) == (id, [number, start, end])
            assert row["chunk"].removeprefix("'") == text[start:end]
            assert np.array_equal(np.float32(json.loads(str(row["embedding"]))), vector)
    assert not list(rows)


def test_chunks_repeat_parquets_own_types_and_pandas_index(chunk):
    table = pd.DataFrame({"text": DOCUMENTS[:1] * 2, "kind": pd.Categorical(["a", "b"])})
    table = pa.table(table.set_axis(pd.RangeIndex(5, 7, name="n")))
    pq.write_table(
        table.append_column("view", pa.array(["x", "y"], pa.string_view())), "in.parquet"
    )
    chunk("--input", "in.parquet", "-o", "out.parquet")
    written = pd.read_parquet("out.parquet")
    half = len(written) // 2
    assert written.index.tolist() == [5] * half + [6] * half and half > 2
    assert written["view"].tolist() == ["x"] * half + ["y"] * half
    assert written["kind"].dtype == "category"


def test_typed_texts_are_chunked_and_redacted(chunk, redact):
    rows = [*map(json.loads, chunk("bad", DOCUMENTS[0]).out.splitlines())]
    assert [row["row"] for row in rows[:3]] == [1, 2, 2] and "text" not in rows[0]
    assert redact("good movie").out == "redacted\n[PER] [PER]\n"
    assert redact("good", "--labels", "LOC", "--keep", "text").out == "text\tredacted\ngood\tgood\n"


def all_bytes():
    for path in filter(Path.is_file, Path().rglob("*")):
        if path.stem == "in":
            continue
        yield path.read_bytes()
        if path.suffix == ".xlsx":
            with zipfile.ZipFile(path) as archive:
                yield from map(archive.read, archive.namelist())


@pytest.mark.parametrize("output", OUTPUTS)
def test_a_redacting_job_writes_the_text_nowhere(redact, interrupt, monkeypatch, output):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    input = output.replace("out", "in")
    write(input, id=["a", "b", "c"], text=[f"{SECRET} was", None, f"good {SECRET} " * 50])
    flags = ["--input", input, "-o", output]
    for run in (lambda: interrupt(redact, *flags, windows=1), lambda: redact(*flags, "--resume")):
        said = run()
        assert "Copied without redaction: 'id'" in said.err and SECRET not in said.out + said.err
        assert not any(SECRET.encode() in each for each in all_bytes())
    assert read(output) == [
        {"id": "a", "redacted": "[PER] [PER]"},
        {"id": "b", "redacted": None},
        {"id": "c", "redacted": "[PER] " * 100},
    ]


def test_typed_texts_are_in_no_file_while_they_are_redacted(redact, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    seen, finish = [], OutputFile.finish
    monkeypatch.setattr(OutputFile, "finish", lambda *it: (seen.extend(all_bytes()), finish(*it)))
    redact(SECRET, "-o", "out.csv")
    assert b"redacted\n[PER]\n" in seen and not any(SECRET.encode() in each for each in seen)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_column_that_repeats_the_text_is_written_only_by_name(redact, format):
    raw = [{"parts": [f"<p>{SECRET.upper()}\nwas</p>"]}]
    write(f"in.{format}", id=[1], text=[f"{SECRET} was"], raw=raw)
    flags = ["--input", f"in.{format}", "-o", (output := f"out.{format}")]
    assert "'raw' repeats the text" in redact(*flags, status=1).err
    assert not any(SECRET.upper().encode() in each for each in all_bytes())
    redact(*flags, "--keep", "ID")
    assert read(output) == [{"id": 1, "redacted": "[PER] [PER]"}]
    redact(*flags, "--keep", "text,raw")
    assert read(output) == [{"text": f"{SECRET} was", "raw": raw[0], "redacted": "[PER] [PER]"}]


def test_no_message_quotes_a_file_without_a_header(redact):
    Path("in.csv").write_text(f"1,{SECRET} was\n2,good\n")
    message = redact("--input", "in.csv", status=1).err
    assert "no column 'text'" in message and SECRET not in message


def test_a_text_that_was_the_index_leaves_a_readable_file(redact):
    pd.DataFrame({"text": [SECRET]}).set_index("text").to_parquet("in.parquet")
    redact("--input", "in.parquet", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").to_dict("records") == [{"redacted": "[PER]"}]


def test_a_redacted_text_too_long_for_excel_goes_on_in_further_cells(redact):
    write("in.csv", text=["no " * 6000])
    redact("--input", "in.csv", "-o", "out.xlsx")
    assert "".join(read("out.xlsx")[0].values()) == "[PER] " * 6000


def test_keep_chooses_any_jobs_columns_and_rounds_no_number(classify):
    Path("in.jsonl").write_text('{"price": 1.10, "note": "x", "text": "good"}\n')
    assert classify("--input", "in.jsonl", "--keep", "price").out.startswith(
        '{"price":1.10, "label"'
    )
    assert "no column 'cost'" in classify("--input", "in.jsonl", "--keep", "cost", status=1).err
