import csv
import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.model import Model


def read_csv(name):
    with Path(name).open(newline="") as file:
        return list(csv.reader(file))


def write_csv(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def read_back(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    with Path(name).open(newline="") as file:
        if name.endswith(".jsonl"):
            return list(map(json.loads, file))
        return list(csv.DictReader(file, delimiter="," if name.endswith(".csv") else "\t"))


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
def test_rows_keep_their_order_and_get_the_classifiers_results(classify, exported, output):
    texts = [f"{index} was " + "good " * (index * 7 % 23) + "so" for index in range(2500)]
    write_csv("in.csv", [["text"], *zip(texts)])
    result = classify("--input", "in.csv", "-o", output)
    expected = amx.Classifier(exported("classifier").folder).predict(texts)
    assert [(row["text"], row["label"], np.float32(row["score"])) for row in read_back(output)] == [
        (text, each.label, each.score) for text, each in zip(texts, expected, strict=True)
    ]
    assert result.out == ""
    assert "2,500 of 2,500 rows" in result.err
    assert "tokens/s" in result.err
    assert {path.name for path in Path().iterdir()} == {"in.csv", output}


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_a_header_alone_gives_an_empty_output(classify, output):
    write_csv("in.csv", [["id", "text"]])
    classify("--input", "in.csv", "-o", output)
    assert read_back(output) == []


def test_results_never_replace_a_column(classify):
    write_csv("in.csv", [["text", "Label"], ["good", "mine"]])
    classify("--input", "in.csv", "-o", "once.csv")
    classify("--input", "once.csv", "-o", "twice.csv")
    header, row = read_csv("twice.csv")
    assert header[1:4] == ["Label", "predicted_label", "predicted_score"]
    assert len(set(header)) == 6
    assert row[1] == "mine"


def test_formulas_are_escaped_for_spreadsheets_only(classify):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "- fine"]
    others = ["-5", "+5", "-1.5e3", "-0,5", "-5%", "-inf", "-", "a=b", "'quoted"]
    write_csv("in.csv", [["text", "=name"], *([cell, "x"] for cell in formulas + others)])
    classify("--input", "in.csv", "-o", "out.csv")
    classify("--input", "in.csv", "-o", "out.jsonl")
    header, *rows = read_csv("out.csv")
    assert header[1] == "'=name"
    assert [row[0] for row in rows] == [f"'{cell}" for cell in formulas] + others
    assert [row["text"] for row in read_back("out.jsonl")] == formulas + others


def test_parquet_keeps_its_types(classify):
    row = {"text": "good", "price": Decimal("1.10"), "day": date(2024, 1, 2), "tags": ["a"]}
    row |= {"at": datetime(2024, 1, 2, 3, 4, 50), "size": np.float32(0.1)}
    pq.write_table(pa.Table.from_pylist([row]), "in.parquet")
    for output in ("out.parquet", "out.csv", "out.jsonl"):
        classify("--input", "in.parquet", "-o", output)
    assert read_back("in.parquet")[0].items() <= read_back("out.parquet")[0].items()
    assert read_csv("out.csv")[1][:6] == [
        "good",
        "1.10",
        "2024-01-02",
        '["a"]',
        "2024-01-02 03:04:50",
        "0.1",
    ]
    assert json.loads(Path("out.jsonl").read_text())["tags"] == ["a"]


def test_json_strings_stay_strings_in_parquet(classify):
    row = {"text": "good", "day": "2024-01-02", "zip": "007", "n": 3, "tags": ["a"], "no": None}
    Path("in.jsonl").write_text(json.dumps(row))
    classify("--input", "in.jsonl", "-o", "out.parquet")
    assert row.items() <= read_back("out.parquet")[0].items()


def test_values_with_no_type_in_common_are_json_in_parquet(classify):
    rows = [{"text": "a", "n": [n, "x"][n % 2], "tags": {f"k{n}": n}} for n in range(300)]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    classify("--input", "in.jsonl", "-o", "out.parquet")
    written = [(json.loads(row["n"]), json.loads(row["tags"])) for row in read_back("out.parquet")]
    assert written == [(row["n"], row["tags"]) for row in rows]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_every_labels_result_can_be_had(cli, exported, output):
    folder, texts = exported("multi_label").folder, ["good", "so bad " * 20]
    model = amx.Classifier(folder, max_tokens=9)
    logits = np.float32([[*each.logits.values()] for each in model.predict(texts)])
    scores = 1 / (1 + np.exp(-logits))
    threshold = float(np.sort(scores[0])[-2:].mean())
    flags = ["--scores", "--logits", "--mark-truncated", "--top-k", 2, "--threshold", threshold]
    result = cli("classify", folder, " ", *texts, "--max-tokens", 9, *flags, "-o", output)
    assert "only the best" not in result.err
    empty, *rows = read_back(output)
    assert not any(list(empty.values())[1:])
    assert [str(row["truncated"]).lower() for row in rows] == ["false", "true"]
    for row, its_logits, its_scores in zip(rows, logits, scores, strict=True):
        assert [np.float32(row[f"logit_{name}"]) for name in model.labels] == list(its_logits)
        assert [float(row[f"score_{name}"]) for name in model.labels] == pytest.approx(its_scores)
        listed = json.loads(row["labels"]) if output == "out.csv" else row["labels"]
        assert listed == [
            {"label": model.labels[index], "score": pytest.approx(its_scores[index])}
            for index in np.argsort(-its_scores)[:2]
            if its_scores[index] >= threshold
        ]


def test_top_k_alone_lists_that_many(classify):
    row = json.loads(classify("good", "--top-k", 2, "--output-format", "jsonl").out)
    first, second = row["labels"]
    assert first == {"label": row["label"], "score": row["score"]}
    assert second["score"] < first["score"]


@pytest.mark.parametrize("output", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
def test_offsets_fit_the_cell_as_it_is_written(cli, output):
    texts = ["- the movie was good, yes", "=bad \ud83d no, the movie \ud83d was good"]
    Path("in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    folder = Path(__file__).with_name("interrupted") / "models/tagger"
    cli("tag", folder, "--input", "in.jsonl", "-o", output)
    for row, text in zip(read_back(output), texts, strict=True):
        (expected,) = amx.TokenClassifier(folder).predict([text.replace("\ud83d", "\ufffd")])
        found = json.loads(row["entities"]) if output.endswith("sv") else row["entities"]
        cut = [row["text"][it["start"] : it["end"]].replace("\\ud83d", "\ud83d") for it in found]
        assert cut == [text[it.start : it.end] for it in expected] != []


def strict_json(text):
    return json.loads(text, parse_float=Decimal, parse_constant=pytest.fail)


def test_jsons_own_numbers_are_not_rounded_and_pythons_nan_becomes_json(classify):
    numbers = '{"price":[1234567890.123456789,1.10,1E+400]}'
    Path("in.jsonl").write_text(
        f'{{"text": 1.10, "a": {numbers}, "b": [NaN, "NaN", -Infinity], '
        '"c": 0.10000000000000001}\n'
        '{"text": NaN}\n{"text": "NaN, \\"Infinity",  "c": 2}\n'
    )
    for output in ("out.csv", "out.jsonl", "out.parquet"):
        classify("--input", "in.jsonl", "-o", output)
    lines = Path("out.jsonl").read_text().splitlines()
    first, second, _ = map(strict_json, lines)
    assert (first["a"], first["b"]) == (strict_json(numbers), ["NaN", "NaN", "-Infinity"])
    assert second == {"text": None, "label": None, "score": None}
    assert lines[2].startswith('{"text": "NaN, \\"Infinity",  "c": 2,')
    assert read_csv("out.csv")[1][:2] == ["1.10", numbers]
    assert classify("1.10").out.split()[-1] == read_csv("out.csv")[1][-1]
    row = read_back("out.parquet")[0]
    assert (row["a"], row["c"]) == ({"price": ["1234567890.123456789", "1.10", "1E+400"]}, 0.1)


def test_a_deeply_nested_value_is_written(classify):
    nested = "[" * 700 + "1.10" + "]" * 700
    Path("in.jsonl").write_text(f'{{"text": "good", "deep": {nested}}}')
    classify("--input", "in.jsonl", "-o", "out.csv")
    assert read_csv("out.csv")[1][1] == nested


def test_results_that_are_not_finite_are_json_too(cli, classify, exported, monkeypatch):
    run = Model.run
    monkeypatch.setattr(Model, "run", lambda *given: run(*given) * np.float32("nan"))
    row = strict_json(classify("good", "--top-k", 1, "--output-format", "jsonl").out)
    assert row["score"] == row["labels"][0]["score"] == "NaN"
    row = strict_json(cli("embed", exported("embedder").folder, "good", "--dimensions", 2).out)
    assert row["embedding"] == ["NaN", "NaN"]


def test_a_multi_label_model_says_that_labels_are_left_out(cli, classify, exported):
    assert "--threshold" in cli("classify", exported("multi_label").folder, "good").err
    assert "--threshold" not in classify("good").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "in.csv"], "is the input"),
        (["-o", "out.xls"], "must end in .csv"),
        (["-o", "missing/out.csv"], "Cannot write missing/out.csv"),
        (["--resume"], "needs the job's output"),
        (["good"], "either texts or --input"),
    ],
)
def test_a_bad_output_is_refused(classify, flags, message):
    write_csv("in.csv", [["text"], ["good"]])
    assert message in classify("--input", "in.csv", *flags, status=1).err
    assert read_csv("in.csv") == [["text"], ["good"]]


def test_pairs_come_from_two_columns(classify, exported):
    write_csv("in.csv", [["a", "b"], ["good", "bad"]])
    classify("--input", "in.csv", "--column", "b", "--column", "a", "-o", "out.jsonl")
    (expected,) = amx.Classifier(exported("classifier").folder).predict([("bad", "good")])
    assert np.float32(read_back("out.jsonl")[0]["score"]) == expected.score


def test_a_reranker_takes_its_query_from_the_command_or_from_each_row(cli, exported):
    folder = exported("reranker").folder
    reranker = amx.Reranker(folder)
    write_csv("in.csv", [["q", "document"], ["why", "good"], ["how", "bad"]])

    def scores(*flags):
        cli("rerank", folder, *flags, "--input", "in.csv", "--instruction", "Find", "-o", "o.csv")
        return [np.float32(row["score"]) for row in read_back("o.csv")]

    assert scores("why") == list(reranker.score("why", ["good", "bad"], "Find"))
    assert scores("--query-column", "q")[1] == reranker.score("how", ["bad"], "Find")[0]


@pytest.mark.parametrize("output", ["out.csv", "out.jsonl", "out.parquet"])
def test_embeddings_are_written_exactly(cli, exported, output):
    folder = exported("embedder").folder
    cli("embed", folder, "good", "bad", "--dimensions", 8, "-o", output)
    cells = [row["embedding"] for row in read_back(output)]
    vectors = np.float32([json.loads(cell) if isinstance(cell, str) else cell for cell in cells])
    assert np.array_equal(vectors, amx.Embedder(folder).encode(["good", "bad"], dimensions=8))
