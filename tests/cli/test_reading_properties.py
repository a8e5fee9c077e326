"""Seeded random tables: they come back cell for cell, and damage never loses a row in silence."""

import csv
import io
import json
import random

import pandas as pd
import pytest

from onnxruntime_ep_amx.jobs.formats import Format
from onnxruntime_ep_amx.jobs.input_files import InputSpec
from onnxruntime_ep_amx.jobs.reading import open_table
from onnxruntime_ep_amx.jobs.rendering import Lines
from onnxruntime_ep_amx.jobs.results import Scored
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.tasks.base.columns import Column, Kind

PIECES = [*'ab""\',;\t| \n\n\\#é😀\x1f\u2028{}[]', "\r\n", "\r", "NA", "007", "text"]


def random_table(seed):
    """Each row's first cell starts with its number."""
    draw = random.Random(seed)
    names = ["text", "id", "note"][: draw.randint(1, 3)]
    draw.shuffle(names)
    rows = [
        ["".join(draw.choices(PIECES, k=draw.randrange(5))) for _ in names]
        for _ in range(draw.randint(1, 6))
    ]
    return draw, names, [[f"<{n}>{row[0]}", *row[1:]] for n, row in enumerate(rows)]


def by_csv(names, rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([names, *rows])
    return text.getvalue()


def by_json(names, rows, **options):
    return "".join(json.dumps(dict(zip(names, row, strict=True)), **options) + "\n" for row in rows)


def by_pandas(method, **options):
    return lambda names, rows: getattr(pd.DataFrame(rows, columns=names), method)(**options)


WRITERS = {
    "a.csv": by_csv,
    "quoted.csv": lambda *table: by_csv(*table, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda *table: by_csv(*table, delimiter=";"),
    "a.tsv": lambda *table: by_csv(*table, delimiter="\t"),
    "pandas.csv": by_pandas("to_csv", index=False, lineterminator="\r\n"),
    "a.jsonl": by_json,
    "indented.jsonl": lambda *table: by_json(*table, indent=1, ensure_ascii=False),
    "pandas.jsonl": by_pandas("to_json", orient="records", lines=True),
    "pandas.json": by_pandas("to_json", orient="records"),
    "pandas.parquet": by_pandas("to_parquet"),
}
TEXT_FILES = ["a.csv", "quoted.csv", "a.tsv", "a.jsonl", "pandas.json"]


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with open_table(InputSpec(path, ["text"], False, "utf-8")) as table:
        return table.columns, list(table.rows())


def cells(rows):
    return [[cell or "" for cell in row.cells.values()] for row in rows]


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_comes_back_cell_for_cell(tmp_path, name):
    ambiguous = 0
    for seed in range(200):
        _, names, rows = random_table(seed)
        try:
            columns, found = read(tmp_path / name, WRITERS[name](names, rows))
        except AmxError as error:
            assert "one row or several" in str(error) or "--header-line" in str(error), seed
            ambiguous += 1
            continue
        assert (list(columns), cells(found)) == (names, rows), seed
        lines = Lines(Format.CSV, columns, [Column("label", Kind.TEXT, None)], "text")
        written = lines.render(Scored(found, [False] * len(found), [[]])).decode()
        assert [row[:-1] for row in csv.reader(io.StringIO(written, newline=""))] == rows, seed
    assert ambiguous <= (5 if name.endswith(".tsv") else 0)


@pytest.mark.parametrize("name", TEXT_FILES)
def test_a_cut_file_keeps_every_row_or_is_refused(tmp_path, name):
    kept = 0
    for seed in range(400):
        draw, names, rows = random_table(seed)
        content = WRITERS[name](names, rows)
        content = content[: draw.randrange(content.index("<0>"), len(content))]
        try:
            found = cells(read(tmp_path / name, content)[1])
        except AmxError:
            continue
        kept += 1
        assert len(found) == content.count("<"), seed
        assert found[:-1] == rows[: len(found)][:-1], seed
    assert kept or name.endswith(".json")  # A cut array is never whole.


@pytest.mark.parametrize("name", TEXT_FILES)
def test_after_a_stray_quote_every_row_is_kept_or_the_file_is_refused(tmp_path, name, capsys):
    for seed in range(1000):
        draw, names, rows = random_table(seed)
        content = WRITERS[name](names, rows)
        at = draw.randrange(len(content))
        try:
            found = cells(read(tmp_path / name, f'{content[:at]}"{content[at:]}')[1])
        except AmxError:
            found = None
        notices = capsys.readouterr().err
        if found is not None:
            starts = ["".join(row).count("<") for row in found]
            assert (sum(starts), max(starts)) == (len(rows), 1), seed
            assert len(found) == len(rows) or notices, seed
