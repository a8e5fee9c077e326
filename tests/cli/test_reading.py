"""Files as people save them give the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CLEAN = 'id,text,note\n007,"good, café",NA\n1.10,"the ""movie""\nwas bad",\n3,\'tis; #1,null\n'
ROWS = list(csv.reader(io.StringIO(CLEAN)))


def saved(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def parsed(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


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
        (saved(lineterminator="\r\n"), []),
        (CLEAN.replace(',"good, café"', ', "good, café" '), []),
        (CLEAN.replace("NA", "NA,,"), []),
        ("Text\n" + CLEAN, []),
        ("a,b,c\n" + CLEAN, ["--header-line", "2"]),
        (gzip.compress(CLEAN.encode(), mtime=0), []),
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
    pq.write_table(pa.table({"text": texts}), "in.parquet")
    expected = classify(*texts).out
    for name, content in {
        "in.txt": "\n\n".join(texts),
        "in.csv": saved([["text"], *zip(texts)]),
        "in.jsonl": "\n".join(map(json.dumps, objects)),
        "in.json": json.dumps(objects, indent=2),
        "line.json": json.dumps(objects),
        "in.jsonl.gz": gzip.compress("".join(map(json.dumps, objects)).encode()),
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
    assert "truncated to fit 1024 tokens: 1" in result.err


@pytest.mark.parametrize(
    ("name", "start"), [("in.csv", "text\n"), ("in.jsonl", '\n{"text": "'), ("in.txt", "a\n")]
)
def test_a_row_past_the_limit_is_refused(read, name, start):
    assert "line 2 is longer than" in read(start + "a" * (17 << 20), name=name, status=1).err


TWO_WAYS = 'id\ttext\n1\t"Best film ever\n2\tb\n3\tit is 5"\n4\td\n'


@pytest.mark.parametrize(
    ("content", "flags", "texts"),
    [
        (
            """id,text\n1,"Best" film ever\n2,'tis fine\n3,b\n4,the dogs'\n5,ok\n""",
            [],
            ['"Best" film ever', "'tis fine", "b", "the dogs'", "ok"],
        ),
        (
            'text\n"line one\nline two"\n"a, b"\n"Best" film ever\n',
            [],
            ["line one\nline two", "a, b", '"Best" film ever'],
        ),
        ('id,text\n1,"a, b"\n2,it is 5"\n', [], ["a, b", 'it is 5"']),
        ('id,text\n1,"open\n2,a 5" disk\n', [], ['"open', 'a 5" disk']),
        ('id,text\n1,"unclosed\n2,b\n', ["--quoting", "none"], ['"unclosed', "b"]),
        (TWO_WAYS, ["--quoting", "none"], ['"Best film ever', "b", 'it is 5"', "d"]),
        (TWO_WAYS, ["--quoting", "standard"], ["Best film ever\n2\tb\n3\tit is 5", "d"]),
        ('id,text\n1,"C:\\a 5\\""\n', ["--quoting", "backslash"], ['C:\\a 5"']),
        (
            "text\nI got a call, text, and an email\nmore, stuff\n",
            [],
            ["I got a call, text, and an email", "more, stuff"],
        ),
        ("text\ncall,text\n", ["--header-line", "1"], ["call,text"]),
        ('id,text\na,"Hello\nthanks, bye"\n', [], ["Hello\nthanks, bye"]),
        ('id,text\n1,"price\n5$,6$"\n', [], ["price\n5$,6$"]),
        ("text\n1, 2 and 3\n4, 5 and 6\n", [], ["1, 2 and 3", "4, 5 and 6"]),
        (
            "text\n1,000 came\n2,500 left\n3,5 stars\n",
            [],
            ["1,000 came", "2,500 left", "3,5 stars"],
        ),
        ("text\na\tb\n", [], ["a\tb"]),
        ("id,text\n1,a,\n2,b,\n3,c,\n", [], ["a", "b", "c"]),
        # A backslash means the same above the row that shows what it means.
        ('id,text\n1,"a,\\\\b"\n2,\\\\c\n3,"\\"d\\" e"\n', [], ["a,\\b", "\\\\c", '"d" e']),
        ('id,text\r\n1,"a\rb"\r\n2,"c\r\nd"\r\n', [], ["a\rb", "c\r\nd"]),
    ],
)
def test_each_row_comes_out_as_it_went_in(read, content, flags, texts):
    assert [row[-3] for row in parsed(read(content, *flags).out)[1:]] == texts


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('"text"\n"1" "a b"\n"2" "c"\n', [["1", "a b"], ["2", "c"]]),
        ('"text"\n"x","a, b"\n"y",""\n', [["x", "a, b"], ["y", ""]]),
        (
            '"n" "text"\n"1" NA "\\"a\\" \\\\b"\n"5" 2 ""\n',
            [["1", "NA", '"a" \\\\b'], ["5", "2", ""]],
        ),
        ('"text";"note"\n"1";"a\nb";""\n', [["1", "a\nb", ""]]),
        ('"text"\n"1" "5\\""\n"2" "a"\n', [["1", '5"'], ["2", "a"]]),
        ("n\ttext\nx\t7\ta, b\n", [["x", "7", "a, b"]]),
        ("text,note\n1,a,\n2,b,\n", [["1", "a", ""], ["2", "b", ""]]),
        ("n,text\n1,7,a\n2,8,b\n3,9,c\n", [["1", "7", "a"], ["2", "8", "b"], ["3", "9", "c"]]),
    ],
)
def test_rs_row_names_are_a_column_without_a_name(read, content, rows):
    header, *found = parsed(read(content).out)
    assert header[0] == ""
    assert [row[:-2] for row in found] == rows
    assert read(saved([header[:-2], *rows])).out.replace('""', "") == read(content).out.replace(
        '""', ""
    )


def test_an_empty_text_is_not_a_missing_one(read):
    assert read('id,text\n1,""\n2,\n').out == 'id,text,label,score\n1,"",,\n2,,,\n'


def test_rows_that_may_be_merged_or_are_left_out_are_reported(read):
    assert "lines 2 to 3 are one row" in read('id,text\na,"b\nc,d"\ne,"f,g"\n').err
    assert "empty rows are left out, the first on line 3" in read("id,text\n1,a\n,\n").err


def test_only_text_is_scored(read, classify):
    lines = ['{"text":NaN}', '{"text":5}', '{"text":"a \\ud83d","k":"\\ud83d","K":1}']
    result = read("\n".join(lines), "-o", "out.parquet", name="in.jsonl")
    assert "line 3 has half a character" in result.err
    expected = [float(row[2]) for row in parsed(classify("5", "a \ufffd").out, delimiter="\t")[1:]]
    table = pq.read_table("out.parquet").to_pydict()
    assert table["score"] == [None, *map(pytest.approx, expected)]
    assert (table["k"][2], table["K"][2]) == ("\\ud83d", 1)


def test_binary_parquet_text_is_decoded_or_refused(classify):
    pq.write_table(pa.table({"text": ["café".encode()]}), "in.parquet")
    assert classify("--input", "in.parquet").out == classify("café").out
    pq.write_table(pa.table({"text": [b"a", b"\xff"]}), "in.parquet")
    assert "row 2 holds bytes" in classify("--input", "in.parquet", status=1).err


@pytest.mark.parametrize("input", ["parts", "parts/*.csv*", "**/part-*"])
def test_shards_are_one_job_in_the_order_of_their_numbers(classify, read, input):
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    Path("parts/part-2.csv").write_text("id,text\n1,good\n")
    Path("parts/part-10.csv.gz").write_bytes(gzip.compress(b"text;note;id\nbad;x;2\n"))
    assert classify("--input", input).out == read("id,text,note\n1,good,\n2,bad,x\n").out
    assert "part of the input" in classify("--input", input, "-o", "parts/part-3.csv", status=1).err
    Path("parts/part-4.csv").write_text("id,body\n3,so\n")
    assert "part-4.csv: The input has no column" in classify("--input", input, status=1).err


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
        ("in.csv", "id,text\n1,a\n2,b,c\n3,d,e\n", [], "line 3 has more cells"),
        ("in.csv", "", [], "no header"),
        ("in.csv", CLEAN.encode("cp1252"), [], "--encoding"),
        ("in.csv", "id,text\n".encode("utf-16-le"), [], "--encoding"),
        ("in.csv", CLEAN, ["--encoding", "klingon"], "no encoding named"),
        ("in.jsonl", '{"text": "a"}\n{"text": \n', [], "line 2 is not valid JSON"),
        ("in.jsonl", '{"text": "a"}\n\n{"text":"a",}\n', [], "line 3 is not valid JSON"),
        ("in.jsonl", '{"text": "a"}\nnull\n', [], "line 2 must be an object"),
        ("in.jsonl", '{"text": "a", "text": "b"}', [], "the key 'text' twice"),
        ("in.jsonl", '{"text": "a"}\n{"text": ["a", "b"]}', [], "line 2 is a list"),
        ("in.jsonl", '{"text": [{"role": "user", "content": "a"}]}', [], "no conversation"),
        ("in.json", '{"text":{"0":"a","1":"b"}}', [], 'orient="records"'),
        ("in.json", '[{"text": "a"},\n', [], "ends inside an array"),
        ("in.csv", 'id,text\n1,"unclosed\n2,b\n3,c\n', [], "line 2 is not closed"),
        ("in.csv", "text\ncall,text\n", [], "--header-line 1"),
        ("in.tsv", TWO_WAYS, [], "lines 2 to 4 could be one row or several. Add --quoting none"),
        ("in.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], [], "Cannot read in.csv.gz"),
        ("in.jsonl", '{"text": "a"}\n3\n', [], "must be an object"),
        ("in.parquet", CLEAN, [], "Cannot read in.parquet"),
        ("in.xls", "PK", [], "save it as CSV"),
        ("in.csv", TWO_WAYS.replace("\t", ","), [], "lines 2 to 4 could be one row or several"),
        ("in.csv", 'id,text\na,"Best film\nb,it is 5"\n', [], "could be one row or several"),
        ("in.csv", 'id,text\n1,"a""b"\n2,"\\"c\\" d"\n', [], "say which is meant"),
        ("in.csv", "id,text\n1,a,b\n2,c,d\n", [], "or name a column of row names"),
        ("in.csv", CLEAN, ["--sheet", "a"], "--sheet is for an Excel workbook"),
    ],
)
def test_a_bad_file_is_refused_before_the_output_is_touched(read, name, content, flags, message):
    Path("out.csv").write_text("earlier results")
    result = read(content, *flags, "-o", "out.csv", name=name, status=1)
    assert message in result.err
    assert "/proc/" not in result.err
    assert Path("out.csv").read_text() == "earlier results"
