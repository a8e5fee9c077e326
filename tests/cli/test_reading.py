"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

CLEAN = 'id,text,note\n007,"good, café",NA\n1.10,"the ""movie""\nwas bad",\n3,\'tis; #1,null\n'
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def parsed(text, **dialect):
    return list(csv.reader(io.StringIO(text), **dialect))


@pytest.fixture
def read(classify):
    def run(content, *flags, name="in.csv", **expected):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return classify("--input", name, *flags, **expected)

    return run


def test_cells_stay_as_typed(read):
    header, *rows = parsed(read(CLEAN).out)
    assert header == [*ROWS[0], "label", "score"]
    assert [row[:3] for row in rows] == ROWS[1:]


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (saved(delimiter=";"), []),
        (saved(delimiter="\t"), []),
        (saved(delimiter="|"), []),
        (saved(quoting=csv.QUOTE_ALL), []),
        (saved(doublequote=False, escapechar="\\"), []),
        (saved(delimiter="|").replace("|", "| "), []),
        ("\ufeff" + CLEAN, []),
        (CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace("\n", "\r", 1), []),
        (CLEAN.removesuffix("\n"), []),
        (saved([[], ROWS[0], [], ROWS[1], ["", "", ""], ["  "], *ROWS[2:], []]), []),
        ("Reviews, by date\n" + CLEAN, []),
        ("Text\n\n" + CLEAN, []),
        ("Reviews,,\nExported,today,\n,,\n" + CLEAN, []),
        ("sep=;\n" + saved(delimiter=";"), []),
        (CLEAN.replace('bad",', 'bad"'), []),
        (CLEAN, ["--column", " TEXT"]),
        (CLEAN.encode("cp1252"), ["--encoding", "cp1252"]),
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
    ],
)
def test_another_spelling_gives_the_clean_result(read, content, flags):
    assert read(content, *flags).out == read(CLEAN).out


def test_a_file_name_is_not_a_pattern(read):
    assert read(CLEAN, name="it's [1]*.CSV").out == read(CLEAN).out


def test_apostrophes_and_hashes_are_text(read):
    rows = [["id", "text"], ["1", "'tis"], ["2", "the dogs'"], ["#3", "x"]]
    assert [row[:2] for row in parsed(read(saved(rows)).out)] == rows


def test_a_tsv_file_need_not_quote(read):
    rows = [["id", "text"], ["1", '"Hi" he said'], ["2", '"open'], ["3", 'a 5" disk drive']]
    result = read("".join("\t".join(row) + "\n" for row in rows), name="in.tsv")
    assert [row[:2] for row in parsed(result.out, delimiter="\t")] == rows


def test_one_column_keeps_its_commas_and_its_empty_text(read):
    rows = parsed(read('text\ngood, bad; so\n\n""\nbad\n').out)
    assert [row[0] for row in rows] == ["text", "good, bad; so", "", "bad"]


def test_an_empty_text_keeps_its_row_and_is_counted(read):
    result = read("id,text\n1,good\n2,\n3,bad\n")
    assert parsed(result.out)[2] == ["2", "", "", ""]
    assert "Empty texts, left without a result: 1" in result.err


def test_repeated_and_empty_names_are_kept(read):
    assert parsed(read(",a,a,text\n1,2,3,good\n").out)[0][:4] == ["", "a", "a", "text"]


def test_json_objects_keep_their_spelling(read):
    lines = ['{"Text":"good","n":1.10,"big":123456789012345678901234567890}', '{"a/b":[1]}', "{}"]
    result = read("\ufeff" + "\r\n\r\n".join(lines), name="in.jsonl").out.splitlines()
    assert all(out.startswith(line[:-1]) for line, out in zip(lines, result, strict=True))
    assert [json.loads(line)["label"] is None for line in result] == [False, True, True]


def test_every_format_gives_the_same_scores(read, classify):
    texts = ["good, so", 'the "movie"', "{bad"]
    objects = [{"text": text} for text in texts]
    duckdb.sql(f"COPY (SELECT unnest(?) AS text) TO '{Path.cwd()}/in.parquet'", params=[texts])
    expected = classify(*texts).out
    for name, content in {
        "in.txt": "\n\n".join(texts),
        "in.csv": saved([["text"], *zip(texts)]),
        "in.jsonl": "\n".join(map(json.dumps, objects)),
        "in.json": json.dumps(objects, indent=2),
        "in.parquet": Path("in.parquet").read_bytes(),
    }.items():
        read(content, "-o", "out.tsv", name=name)
        assert Path("out.tsv").read_text() == expected, name


@pytest.mark.parametrize(
    ("piped", "flags"),
    [
        ("good\nbad\n", []),
        ("text\ngood\nbad\n", ["--column", "text"]),
        ('{"text": "good"}\n{"text": "bad"}\n', ["--column", "text"]),
    ],
)
def test_standard_input(exported, classify, piped, flags):
    program = Path(sys.executable).with_name("ort-amx")
    command = [program, "classify", exported("classifier").folder, "--input", "-", *flags]
    assert subprocess.check_output(command, input=piped, text=True) == classify("good", "bad").out


def test_a_large_cell_is_kept_whole_and_its_cut_is_counted(read):
    text = "good " * 1_000_000
    result = read(f"id,text\n1,{text}\n")
    assert f"\n1,{text}," in result.out
    assert "truncated to fit 512 tokens: 1" in result.err


def test_rows_past_the_memory_limit_are_refused(read, monkeypatch):
    monkeypatch.setattr("onnxruntime_ep_amx.jobs.reading._MEMORY_LIMIT", "1 MB")
    assert "too large to stream" in read("text\n" + "good\n" * 1_000_000, status=1).err


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        (
            "in.csv",
            "Title\nid;review\n1;a\n",
            [],
            "no column 'text'. Its columns are 'id', 'review'",
        ),
        ("in.csv", "id,tag\n1,text\n2,b\n", [], "Its columns are 'id', 'tag'"),
        ("in.csv", "Text,TEXT\na,b\n", [], "more than one column 'text'"),
        ("in.csv", "id,text\n1,a\n2,b,c\n3,d,e\n", [], "Line: 3"),
        ("in.csv", "", [], "no header"),
        ("in.csv", CLEAN.encode("cp1252"), [], "--encoding"),
        ("in.csv", "id,text\n".encode("utf-16-le"), [], "--encoding"),
        ("in.csv", CLEAN, ["--encoding", "klingon"], "no encoding named"),
        ("in.jsonl", '{"text": "a"}\n{"text": \n', [], "Malformed JSON"),
        ("in.jsonl", '{"text": "a"}\n3\n', [], "must be an object"),
        ("in.parquet", CLEAN, [], "Cannot read in.parquet"),
        ("in.xlsx", "PK", [], "save it as CSV"),
    ],
)
def test_a_bad_file_is_refused_before_the_output_is_touched(read, name, content, flags, message):
    Path("out.csv").write_text("earlier results")
    result = read(content, *flags, "-o", "out.csv", name=name, status=1)
    assert message in result.err
    assert "/proc/" not in result.err
    assert Path("out.csv").read_text() == "earlier results"
