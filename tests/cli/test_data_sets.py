"""Data sets as Spark, pyarrow and pandas write them."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

SPARK_SCHEMA = "org.apache.spark.sql.parquet.row.metadata"
SPARK_PART = "part-00000-5407971d-f41e-4a73-882b-ff41ec9cae89.c000.csv"
PARTITIONED = pa.table(
    {
        "text": ["good", "bad", "so so", "dull"],
        "lang": ["de", "a/b c:é=%41", None, "en"],
        "year": [2024, 9, 10, 2024],
        "zip": ["007", "10", "10", "10"],
    }
)


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        pq.write_table(pa.table(content), name)


@pytest.fixture
def rows(classify):
    """The input's own columns, as a job writes them to Parquet or to JSON Lines."""

    def run(input, output="out.jsonl"):
        classify("--input", input, "-o", output)
        if output.endswith(".parquet"):
            found = pq.read_table(output).to_pylist()
        else:
            found = map(json.loads, Path(output).read_text().splitlines())
        return [{key: row[key] for key in row if key not in ("label", "score")} for row in found]

    return run


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("format", ["parquet", "csv"])
@pytest.mark.parametrize("input", ["data", "data/**/*"])
def test_partitions_are_columns_and_hidden_files_are_not_read(rows, input, format, output):
    layout = {"partitioning": ["lang", "year", "zip"], "partitioning_flavor": "hive"}
    ds.write_dataset(PARTITIONED, "data", format=format, **layout)
    for hidden in ("_temporary/0/a", ".staging/a", "lang=de/_a", "lang=de/.a", "_metadata"):
        put(f"data/{hidden}.{format}", "half written")
    put(f"data/lang=de/empty.{format}", "")
    found = sorted(rows(input, output), key=lambda row: row["text"])
    assert found == PARTITIONED.sort_by("text").to_pylist()


def test_objects_get_their_partitions_unless_they_hold_them(rows):
    put("data/_n=1/a.json", '{"text": "good"}\n{}\n')
    put("data/_n=2/a.json", '{"_n": 2.0, "text": "bad"}\n')
    assert rows("data") == [{"text": "good", "_n": 1}, {"_n": 1}, {"_n": 2, "text": "bad"}]


def test_a_pattern_reaches_a_hidden_name_that_it_spells(rows):
    put("_mine/_a.csv", "text\ngood\n")
    assert rows("_mine/_*.csv") == [{"text": "good"}]


def test_what_is_no_data_set_is_refused(classify):
    put("data/lang=de/a.parquet", {"text": ["good"]})
    inside = classify("--input", "data", "-o", "data/lang=de/out.parquet", status=1)
    assert "part of the input" in inside.err
    put("data/_delta_log/0.json", "{}")
    assert "Delta table" in classify("--input", "data", status=1).err
    put("plain/de/a.parquet", {"text": ["good"]})
    assert "a quoted pattern" in classify("--input", "plain", status=1).err


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        ([r'1,"a, C:\\dir\\\\x"', r"2,\\share\x"], [r"a, C:\dir\\x", r"\\share\x"]),
        ([r'1,"it is 5\""', '2,""', "3,"], ['it is 5"', "", None]),
        ([r'1,"say \"hi\",', r'\\\"x\\"'], ['say "hi",\n\\"x\\']),
        ([r'1,"a, \\b"', '2,"a ""b"""'], [r"a, \\b", 'a "b"']),  # With option("escape", '"').
    ],
)
def test_sparks_csv_is_read_with_its_backslashes(rows, lines, texts):
    put(f"data/{SPARK_PART}", "\n".join(["id,text", *lines, ""]))
    assert [row["text"] for row in rows("data")] == texts


def frame(index):
    columns = {
        "text": ["good", "bad", "so so", "dull"],
        "big": pd.array([2**53 + 1, None, 1, 2], "Int64"),
        "size": pd.Categorical([*"slsl"], [*"sml"], ordered=True),
        "at": pd.date_range("2024-03-30", periods=4, tz="Europe/Berlin"),
        "month": pd.period_range("2024-01", periods=4, freq="M"),
    }
    return pd.DataFrame(columns).set_axis(index)


INDEXES = [
    pd.RangeIndex(4),
    pd.RangeIndex(10, 18, 2, name="row"),
    pd.RangeIndex(4, name="text"),
    pd.Index([*"abcd"], name="score"),
    pd.MultiIndex.from_product([[1, 2], ["a", "b"]], names=["n", None]),
]


@pytest.mark.parametrize("index", INDEXES)
@pytest.mark.parametrize("input", ["in.parquet", "parts"])
def test_pandas_reads_back_its_frame(classify, index, input):
    given = frame(index)
    given.attrs = {"source": "a survey"}
    given.to_parquet("in.parquet")
    Path("parts").mkdir()
    given[:1].to_parquet("parts/0.parquet")
    given[1:].to_parquet("parts/1.parquet")
    classify("--input", input, "-o", "out.parquet")
    found, schema = pd.read_parquet("out.parquet"), pq.read_schema("out.parquet")
    pd.testing.assert_frame_equal(found.iloc[:, :-2], given)
    assert found.attrs == given.attrs
    assert [it["field_name"] for it in schema.pandas_metadata["columns"]] == schema.names


def test_a_range_index_is_a_column_in_other_formats(rows):
    frame(INDEXES[1]).to_parquet("in.parquet", row_group_size=3)
    assert [row["row"] for row in rows("in.parquet")] == [10, 12, 14, 16]
    frame(INDEXES[0])[2:].to_parquet("in.parquet")
    assert [row["__index_level_0__"] for row in rows("in.parquet")] == [2, 3]


def test_pandas_reads_back_partitions_and_numbered_columns(classify):
    given = frame(INDEXES[3]).assign(part=[1, 1, 2, 2])
    given.to_parquet("data", partition_cols=["part"])
    classify("--input", "data", "-o", "out.parquet")
    found = pd.read_parquet("out.parquet").iloc[:, :-2]
    pd.testing.assert_frame_equal(found, given.astype({"part": "int32"}))
    pd.DataFrame([["good", 1]]).to_parquet("in.parquet")
    classify("--input", "in.parquet", "--column", 0, "-o", "out.parquet")
    assert list(pd.read_parquet("out.parquet")) == ["0", "1", "label", "score"]


def test_the_schemas_metadata_stays_true(classify):
    text = {"name": "text", "type": "string", "nullable": False, "metadata": {"comment": "a"}}
    said = {SPARK_SCHEMA: json.dumps({"type": "struct", "fields": [text]}), "licence": "CC0"}
    field = pa.field("text", pa.string(), nullable=False, metadata={"unit": "words"})
    for part in "12":
        schema = pa.schema([field], said | {"part": part, "parquet.avro.schema": "{}"})
        put(f"data/n={part}/a.parquet", pa.table([["good"]], schema=schema))
    classify("--input", "data", "-o", "out.parquet")
    schema = pq.read_schema("out.parquet")
    assert schema.field("text").equals(field, check_metadata=True)
    assert set(schema.metadata) == {SPARK_SCHEMA.encode(), b"licence"}
    first, *added = json.loads(schema.metadata[SPARK_SCHEMA.encode()])["fields"]
    assert first == text
    assert {it["name"]: it["type"] for it in added} == {
        "n": "integer",
        "label": "string",
        "score": "float",
    }


def test_int96_keeps_its_years_or_its_nanoseconds(classify, rows):
    def write(**columns):
        table = pa.table({"text": ["good"], **columns})
        pq.write_table(
            table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False
        )

    last, fine = datetime(9999, 12, 31, 23, 59, 59, 999999), pa.array([1], pa.timestamp("ns"))
    write(at=[last], nested=[{"days": [datetime(1, 1, 1)]}])
    assert rows("in.parquet", "out.parquet") == [
        {"text": "good", "at": last, "nested": {"days": [datetime(1, 1, 1)]}}
    ]
    assert rows("in.parquet")[0]["at"] == "9999-12-31 23:59:59.999999"
    write(fine=fine)
    assert rows("in.parquet")[0]["fine"] == "1970-01-01 00:00:00.000000001"
    write(at=[last], fine=fine)
    assert (
        "'fine' has nanoseconds and 'at' a year" in classify("--input", "in.parquet", status=1).err
    )


def test_shards_get_the_types_that_hold_them_all(rows):
    put("data/1.parquet", {"text": ["good"], "n": [1], "note": [None], "only": [True]})
    put("data/2.parquet", {"n": [0.5], "text": ["bad"], "note": ["x"]})
    assert rows("data", "out.parquet") == [
        {"text": "good", "n": 1.0, "note": None, "only": True},
        {"text": "bad", "n": 0.5, "note": "x", "only": None},
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([2**53 + 1], [0.5]),
        ([Decimal("1234567890.123456789")], [0.5]),
        ([datetime(9999, 1, 1)], pa.array([1], pa.timestamp("ns"))),
        ([1], ["a"]),
    ],
)
def test_shards_whose_common_type_would_change_a_value_are_refused(classify, one, other):
    put("data/1.parquet", {"text": ["good"], "amount": one})
    put("data/2.parquet", {"text": ["bad"], "amount": other})
    assert "amount" in classify("--input", "data", "-o", "out.parquet", status=1).err
    assert not list(Path().glob("out.*"))
