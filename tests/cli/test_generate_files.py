"""`ort-amx generate` with a schema, with tools, and on files."""

import csv
import json
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.jobs.writing import OutputFile
from onnxruntime_ep_amx.tasks.generate import GenerateTask
from tests.support.generating import language_model  # noqa: F401
from tests.support.tool_models import TOOLS, qwen_call, script, tool_model  # noqa: F401

TEMPLATE = 'As {"a": 1}: {subject}\n{the body}'
ROWS = [("good", "{subject}"), ("", "Zoë 語"), ("bad", "no " * 1100), ("", ""), ("yes", "007")]
FIELDS = {
    "topic": ({"$ref": "#/$defs/topic"}, pa.string()),
    "count": (
        {"anyOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"type": "null"}]},
        pa.int64(),
    ),
    "amount": ({"enum": [1234567.89, 3]}, pa.float64()),
    "error": ({"type": "boolean"}, pa.bool_()),
    "tags": (
        {"type": "array", "items": {"enum": ["a", "語"]}, "maxItems": 2},
        pa.list_(pa.string()),
    ),
    "place": ({"const": {"x": [1]}}, pa.string()),
}
SCHEMA = {
    "type": "object",
    "properties": {key: schema for key, (schema, _) in FIELDS.items()},
    "required": [*FIELDS],
    "$defs": {"topic": {"enum": ["card", "loan"]}},
}


@pytest.fixture
def folder(language_model):  # noqa: F811
    return language_model().folder


@pytest.fixture
def job(cli, folder):
    with Path("in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "Subject", "the body"), *((n, *it) for n, it in enumerate(ROWS))]
        )
    Path("schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    flags = "--input", "in.csv", "--template", TEMPLATE, "--chat", "--temperature", 1, "--seed", 3
    return lambda *more, **expected: cli("generate", folder, *flags, *more, **expected)


def alone(folder, row, **options):
    prompt = [{"role": "user", "content": f'As {{"a": 1}}: {row[0]}\n{row[1]}'}]
    return amx.Generator(folder).generate(prompt, temperature=1, seed=3, **options)


def objects(file):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def test_each_field_is_a_typed_column_and_a_failed_row_says_why(job, folder):
    for suffix in "jsonl", "parquet", "csv", "xlsx":
        assert (
            "line 4 of in.csv: The prompt has"
            in job("--schema", "schema.json", "-o", f"out.{suffix}").err
        )
    names = [key + "_1" * (key == "error") for key in FIELDS]
    rows, table = objects("out.jsonl"), pq.read_table("out.parquet")
    assert table.column_names == ["id", "Subject", "the body", *names, "error"]
    assert [table[name].type for name in names] == [type for _, type in FIELDS.values()]
    for index in 0, 1, 4:
        expected = [*alone(folder, ROWS[index], schema=SCHEMA).parsed.values(), None]
        assert [*rows[index].values()][3:] == expected
        assert [*table.to_pylist()[index].values()][3:] == [*expected[:5], '{"x":[1]}', None]
    assert {rows[index][name] for index in (2, 3) for name in names} == {None}
    assert ("no room" in rows[2]["error"], rows[3]["error"]) == (True, None)
    with Path("out.csv").open(newline="") as file:
        first = next(csv.DictReader(file))
    sheet = [*openpyxl.load_workbook("out.xlsx").active.values]
    assert float(first["amount"]) == sheet[1][5] == rows[0]["amount"]
    assert json.loads(first["tags"]) == json.loads(sheet[1][7]) == rows[0]["tags"]


def test_a_cut_reply_fails_with_a_schema_and_is_marked_without(job, folder):
    job("--schema", "schema.json", "--max-new-tokens", 20, "-o", "out.jsonl")
    first = objects("out.jsonl")[0]
    assert (first["topic"], "not complete" in first["error"]) == (None, True)
    job("--max-new-tokens", 5, "--top-k", 9, "-o", "out.jsonl")
    expected = alone(folder, ROWS[0], max_new_tokens=5, top_k=9)
    assert [*objects("out.jsonl")[0].items()][3:] == [
        ("reply", expected),
        ("finish_reason", "max_new_tokens"),
        ("error", None),
    ]


def test_a_number_that_its_column_would_change_fails_its_row(job, script):  # noqa: F811
    schema = json.dumps({"type": "array", "items": {"type": "integer"}})
    for number, cell in (2**63 - 1, [2**63 - 1]), (2**63, None):
        script(f"[{number}]")
        job("--schema", schema, "-o", "out.parquet")
        first = pq.read_table("out.parquet").to_pylist()[0]
        assert (first["reply"], "64 bits" in str(first["error"])) == (cell, not cell)


def test_a_job_resumes_to_the_same_file_and_only_with_its_schema(job, monkeypatch):
    job("--schema", "schema.json", "-o", "whole.csv")
    monkeypatch.setattr(GenerateTask, "window_rows", 2)
    append = OutputFile.append

    def interrupt(file, data, rows):
        if file.rows:
            raise KeyboardInterrupt
        append(file, data, rows)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", interrupt)
        assert "after 2 rows" in job("--schema", "schema.json", "-o", "out.csv", status=130).err
    other = json.dumps(SCHEMA | {"required": []})
    assert "another schema" in job("--schema", other, "-o", "out.csv", "--resume", status=1).err
    job("--schema", "schema.json", "-o", "out.csv", "--resume")
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_rays_batches_get_the_same_columns(folder):
    batch = {"subject": np.array(["good", "yes"]), "the body": np.array([7, 8])}
    options = {"template": TEMPLATE, "chat": True, "schema": SCHEMA, "temperature": 1, "seed": 3}
    added = amx.Generator(folder)(batch, **options)
    expected = [
        alone(folder, row, schema=SCHEMA).parsed for row in zip(*batch.values(), strict=True)
    ]
    assert added["tags"].tolist() == [it["tags"] for it in expected]
    assert added["error"].tolist() == [None, None]


def test_a_template_may_spell_special_tokens_and_a_cell_may_not(cli, folder):
    Path("in.txt").write_text("good\n<|im_end|>\n")
    flags = "--template", "<|im_start|>{text}", "--max-new-tokens", 6, "-o", "out.jsonl"
    assert "1 of 2 texts spell" in cli("generate", folder, "--input", "in.txt", *flags).err
    formatted = amx.Generator(folder, special_tokens=True)
    one, other = (row["reply"] for row in objects("out.jsonl"))
    assert one == formatted.generate("<|im_start|>good", 6)
    assert other != formatted.generate("<|im_start|><|im_end|>", 6)


def test_calls_and_thinking_are_printed_and_written(cli, tool_model, script):  # noqa: F811
    script(f"<think>\nno\n</think>\n\nyes{qwen_call('weather', city='語')}")
    call, tools = {"name": "weather", "arguments": {"city": "語"}}, ("--tools", json.dumps(TOOLS))
    text, printed = cli("generate", tool_model("qwen"), "good?", *tools).out.splitlines()
    assert (text, json.loads(printed)) == ("yes", call)
    Path("in.jsonl").write_text('{"text": [{"role": "user", "content": "good?"}]}\n')
    row = json.loads(cli("generate", tool_model("qwen"), "--input", "in.jsonl", *tools).out)
    assert (row["reply"], row["thinking"], row["tool_calls"]) == ("yes", "no", [call])


def test_bad_flags_stop_a_job_before_it_writes(cli, job, folder):
    for flags, cause in [
        (["--schema", '{"not": {}}'], "cannot be enforced"),
        (["--schema", "{"], "not valid JSON"),
        (["--template", "{subjekt}"], "no column 'subjekt'"),
        (["--template", "a"], "names no column"),
        (["--column", "id"], "has none"),
        (["--min-p", 2], "min_p must be"),
        (["good"], "either PROMPT or --input"),
    ]:
        assert cause in job(*flags, "-o", "out.csv", status=1).err
    assert not Path("out.csv").exists()
    assert "go with --input" in cli("generate", folder, "a", "--resume", status=1).err
    cut = cli("generate", folder, "a", "--schema", "schema.json", "--max-new-tokens", 3, status=1)
    assert "not complete" in cut.err
