"""Excel workbooks. XlsxWriter and calamine, which the product does not use, write and read them."""

import json
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook

import onnxruntime_ep_amx as amx

OUTPUT = "onnxruntime_ep_amx.jobs.workbook_output"
TEXTS = ["007", "=1+1", "#N/A", "TRUE", " a\r\nb\x1f ", " ", "a_x0020_b_x000D_", "x005F_", "é😀"]
TYPED = {
    "count": (7, "General"),
    "share": (0.125, "0.0%"),
    "is": (True, "General"),
    "day": (date(2024, 1, 2), "dd/mm/yyyy"),
    "at": (datetime(2024, 1, 2, 3, 4, 5), "yyyy-mm-dd hh:mm:ss"),
    "hour": (time(3, 4), "hh:mm"),
    "long": (timedelta(hours=25), "[h]:mm"),
    "zip": (501, "00000"),
}


def write(name="in.xlsx", *, corner=(0, 0), options=None, **sheets):
    """A cell is a value, or a value and its number format."""
    with xlsxwriter.Workbook(name, {"strings_to_formulas": False, **(options or {})}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            if title == "hidden":
                sheet.hide()
            for row, cells in enumerate(rows, corner[0]):
                for column, cell in enumerate(cells, corner[1]):
                    value, format = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(row, column, value, book.add_format({"num_format": format}))


def read(name="out.xlsx"):
    return CalamineWorkbook.from_path(name).get_sheet_by_index(0).to_python()


def objects(result):
    return list(map(json.loads, result.out.splitlines()))


def test_texts_stay_texts(classify, exported):
    write(data=[["text"], *zip(TEXTS)])
    classify("--input", "in.xlsx", "-o", "out.xlsx")
    header, *rows = read()
    assert header == ["text", "label", "score"]
    assert [row[0] for row in rows] == TEXTS
    expected = amx.Classifier(exported("classifier").folder).predict(filter(str.strip, TEXTS))
    assert [(row[1], np.float32(row[2])) for row in rows if row[1]] == [
        (it.label, it.score) for it in expected
    ]
    assert {it.data_type for it in openpyxl.load_workbook("out.xlsx").active["A"]} == {"s"}
    assert {path.name for path in Path().iterdir()} == {"in.xlsx", "out.xlsx"}


@pytest.mark.parametrize("options", [{}, {"date_1904": True}])
def test_numbers_and_dates_keep_their_types_and_their_formats(classify, options):
    write(data=[["text", *TYPED], ["good", *TYPED.values()]], options=options)
    for output in ("out.xlsx", "out.parquet"):
        classify("--input", "in.xlsx", "-o", output)
    values, formats = map(list, zip(*TYPED.values(), strict=True))
    assert read()[1][1:-2] == values
    assert [it.number_format for it in openpyxl.load_workbook("out.xlsx").active[2]][
        1:-2
    ] == formats
    assert [*pq.read_table("out.parquet").to_pylist()[0].values()][1:-2] == [*values[:-1], "00501"]
    assert classify("--input", "in.xlsx").out.splitlines()[1].split("\t")[1:-2] == [
        *(
            "7",
            "0.125",
            "true",
            "2024-01-02",
            "2024-01-02 03:04:05",
            "03:04:00",
            "25:00:00",
            "00501",
        )
    ]


def test_a_column_of_several_types_is_text_in_parquet(classify):
    write(data=[["text"], ["good"], [5], [TYPED["day"]]])
    classify("--input", "in.xlsx", "-o", "out.parquet")
    assert pq.read_table("out.parquet")["text"].to_pylist() == ["good", "5", "2024-01-02"]


def test_a_formula_is_its_value_or_else_its_text(classify):
    with xlsxwriter.Workbook("in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write(0, 0, "text")
        sheet.write_formula(1, 0, '="go"&"od"', value="good")
        sheet.write_formula(2, 0, "=NA()", value="#N/A")
    rows = objects(classify("--input", "in.xlsx", "--output-format", "jsonl"))
    assert [(row["text"], bool(row["label"])) for row in rows] == [("good", True), ("#N/A", False)]
    pd.DataFrame({"text": ["=1+1"]}).to_excel("in.xlsx", index=False, engine="openpyxl")
    assert "without a value" in classify("--input", "in.xlsx", "-o", "out.xlsx").err
    assert read()[1][0] == "=1+1"


def test_titles_margins_and_other_sheets_make_no_difference(classify):
    rows = [["id", "Text ", 2024], [1, "good", 3], [2, "bad", 4, "a remark"]]
    write(data=rows)
    clean = classify("--input", "in.xlsx").out
    assert [line.split("\t")[:4] for line in clean.splitlines()[::2]] == [
        ["id", "Text ", "2024", ""],
        ["2", "bad", "4", "a remark"],
    ]
    titled = [["Reviews"], ["Exported", TYPED["day"]], [], *rows[:2], [], rows[2], [(None, "0.0")]]
    write(cover=[["About this file"]], hidden=rows, data=titled, empty=[], corner=(1, 2))
    result = classify("--input", "in.xlsx")
    assert result.out == clean
    assert "only the sheet 'data'" in result.err
    assert "the header is in row 5" in result.err


def test_one_of_several_tables_must_be_chosen(classify):
    write(May=[["text"], ["good"]], June=[["text"], ["bad"]])
    assert "'May', 'June' each have" in classify("--input", "in.xlsx", status=1).err
    assert classify("--input", "in.xlsx", "--sheet", "june").out == classify("bad").out
    assert "no sheet 'July'" in classify("--input", "in.xlsx", "--sheet", "July", status=1).err


def test_a_folder_of_workbooks_is_read_without_excels_lock_files(classify):
    Path("books").mkdir()
    write("books/1.xlsx", data=[["text"], ["good"]])
    write("books/2.xlsx", data=[["text"], ["bad"]])
    Path("books/~$1.xlsx").write_text("locked")
    assert classify("--input", "books").out == classify("good", "bad").out


def edit_sheet(edit):
    with zipfile.ZipFile("in.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("in.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, edit(content) if name.endswith("sheet1.xml") else content)


def test_a_sheet_that_understates_its_size_is_read_whole(classify):
    write(data=[["text"], ["good"], ["bad"]])
    edit_sheet(lambda xml: xml.replace(b"A1:A3", b"A1"))
    assert classify("--input", "in.xlsx").out == classify("good", "bad").out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda xml: xml[:-30], "the workbook is damaged"),
        (lambda xml: xml + b" " * (2 << 20), "unpacks to 2 MiB, and a workbook's limit is 1 MiB"),
        (lambda xml: xml.replace(b'row r="2"', b'row r="2000000000"'), "at most 1,048,576 rows"),
        (lambda xml: xml.replace(b"45293", b"1e12"), "Cell B2 is marked as a date"),
    ],
)
def test_a_bad_workbook_is_refused(classify, monkeypatch, edit, message):
    monkeypatch.setattr("onnxruntime_ep_amx.jobs.workbook_input.MAX_UNPACKED_BYTES", 1 << 20)
    write(data=[["text", "day"], ["good", TYPED["day"]]])
    edit_sheet(edit)
    assert message in classify("--input", "in.xlsx", status=1).err


def test_another_file_is_no_workbook(classify):
    Path("in.xlsx").write_text("text\ngood\n")
    assert "not a whole .xlsx workbook" in classify("--input", "in.xlsx", status=1).err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}, {"note": "a" * 32_768}], "column 'note' in line 2 of in.jsonl is longer"),
        ([{"text": "😀" * 16_384}], "column 'text' in line 1"),
        ([{"text": "a", "list": [1] * 20_000}], "column 'list' in line 1"),
        ([{"text": "a"} | dict.fromkeys(map(str, range(16_382)))], "16,384 columns, not 16,385"),
        ([{"text": "a"}] * 3, "3 rows, not 4"),
    ],
)
def test_what_a_sheet_cannot_hold_is_refused_before_the_work(classify, monkeypatch, rows, message):
    monkeypatch.setattr(f"{OUTPUT}.MAX_ROW", 3)
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert message in classify("--input", "in.jsonl", "-o", "out.xlsx", status=1).err
    assert not list(Path().glob("out.*"))


def test_the_longest_cell_is_whole(classify):
    classify(text := "a" * 32_767, "-o", "out.xlsx")
    assert read()[1][0] == text


def test_a_vector_is_whole_or_refused(cli, exported, monkeypatch):
    monkeypatch.setattr(f"{OUTPUT}.MAX_DIMENSIONS", 8)
    folder = exported("embedder").folder
    assert "add --dimensions" in cli("embed", folder, "good", "-o", "out.xlsx", status=1).err
    cli("embed", folder, "good", "--dimensions", 8, "-o", "out.xlsx")
    expected = amx.Embedder(folder).encode(["good"], dimensions=8)
    assert np.array_equal(np.float32([json.loads(read()[1][1])]), expected)


def test_entities_that_overflow_a_cell_go_on_in_further_columns(cli):
    folder = Path(__file__).with_name("interrupted") / "models/tagger"
    texts = ["so so, the movie was good. " * 600, "good"]
    assert "too long for a cell" in cli("tag", folder, *texts, "-o", "out.xlsx").err
    header, *rows = read()
    assert header[1:3] == ["entities", "entities_1"]
    found = [[it for cell in row[1:] if cell for it in json.loads(cell)] for row in rows]
    expected = objects(cli("tag", folder, *texts, "--output-format", "jsonl"))
    assert found == [row["entities"] for row in expected]
