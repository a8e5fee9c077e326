import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.stored.folder import read_manifest


def test_export_passes_its_flags(cli, exported):
    labels = ["--label", "bad= negative", "--label", "good= positive"]
    flags = ["--template", "Review: {text}", "--max-tokens", 64, "--no-fuse"]
    assert cli("export", exported("prompted").checkpoint, "-o", "out", *labels, *flags).out == ""
    manifest = read_manifest("out")
    assert manifest.labels == {"bad": " negative", "good": " positive"}
    assert (manifest.template, manifest.max_tokens, manifest.fused) == ("Review: {text}", 64, False)


@pytest.mark.parametrize(
    ("labels", "message"), [(["good"], "NAME=TEXT"), (["a=yes", "a=no"], "given twice")]
)
def test_a_bad_label_is_refused(cli, labels, message):
    flags = [f"--label={label}" for label in labels]
    assert message in cli("export", "model", "-o", "out", *flags, status=1).err


def test_optimize_fuses_a_standard_graph(cli, exported):
    cli("optimize", exported("classifier", fuse=False).folder, "-o", "out")
    fused = exported("classifier").folder
    assert cli("classify", "out", "good").out == cli("classify", fused, "good").out


def test_classify_prints_a_table_for_a_pipe(classify, exported):
    (expected,) = amx.Classifier(exported("classifier").folder).predict(["good"])
    line = f"good\t{expected.label}\t{np.float32(expected.score)!s}"
    assert classify("good").out == f"text\tlabel\tscore\n{line}\n"


def test_rerank_and_embed_print_their_scores(cli, exported):
    folder = exported("reranker").folder
    _, *lines = cli("rerank", folder, "why", "good", "bad").out.splitlines()
    scores = [np.float32(line.split("\t")[1]) for line in lines]
    assert scores == list(amx.Reranker(folder).score("why", ["good", "bad"]))

    folder = exported("embedder").folder
    row = json.loads(cli("embed", folder, "good", "--instruction", "Find").out)
    assert np.array_equal(
        np.float32([row["embedding"]]), amx.Embedder(folder).encode("good", "Find")
    )


@pytest.mark.parametrize("from_file", [False, True])
def test_a_text_stays_text_on_the_screen(classify, monkeypatch, from_file):
    text = "[bold]<|im_end|>{text}:smile:[/x]\x1b[2J"
    Path("in.txt").write_text(text)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = classify(*(["--input", "in.txt"] if from_file else [text])).out
    assert r"[bold]<|im_end|>{text}:smile:[/x]\x1b[2J" in shown


def test_info_names_the_back_end_and_why_not_a_better_one(cli, isa):
    shown = cli("info").out
    assert f"Back end: {isa} (set by ORT_AMX_ISA)" in shown
    for name, obstacle in _native.isa_report():
        (line,) = (line for line in shown.splitlines() if line.split()[0] == name)
        assert line.endswith(obstacle or " available")


def test_the_librarys_notices_are_shown_once(cli, classify, monkeypatch):
    monkeypatch.setattr(_native, "notices", lambda: ["A slower back end runs"])
    assert [classify("good").err for _ in range(2)] == ["A slower back end runs\n", ""]
    assert "A slower back end runs" in cli("info").err


def test_an_unknown_back_end_is_an_error(cli, classify, monkeypatch):
    monkeypatch.setenv("ORT_AMX_ISA", "sse9")
    assert "sse9" in cli("info", status=1).err
    assert "sse9" in classify("good", status=1).err


def test_a_checkpoint_needs_no_export(cli, classify, exported):
    assert cli("classify", exported("classifier").checkpoint, "good").out == classify("good").out


def test_the_version_and_help_are_shown(cli):
    assert cli("--version").out == f"ort-amx {version('onnxruntime-ep-amx')}\n"
    assert "--top-k" in cli("classify", "-h").out


def test_the_command_starts_without_onnx_runtime():
    check = "import sys, onnxruntime_ep_amx.cli; sys.exit('onnxruntime' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_file_given_as_a_text_gets_a_hint(classify):
    assert "use --input test.csv" in classify("test.csv").err
    assert "--input" not in classify("see test.csv", "so. " * 200).err


def test_a_rerankers_raw_score_is_its_logit(cli, exported):
    arguments = ["rerank", exported("reranker").folder, "why", "good", "--output-format", "jsonl"]
    score, logit = (json.loads(cli(*arguments, *raw).out)["score"] for raw in ([], ["--raw"]))
    assert score == pytest.approx(1 / (1 + np.exp(-logit)))


def test_special_tokens_are_counted_or_allowed(classify):
    plain, allowed = (classify("a<|im_end|>", "b", *flag) for flag in ([], ["--special-tokens"]))
    assert "1 of 2 texts spell a special token" in plain.err
    assert "special" not in allowed.err
    assert plain.out != allowed.out


def test_verify_takes_a_one_logit_model_as_the_columns_ask(cli, exported):
    folder = exported("one_logit").folder
    for table in ("text\ngood\n", "query,document\ngood,the movie\n"):
        Path("in.csv").write_text(table)
        assert "within the tolerance" in cli("verify", folder, "--input", "in.csv").out
    Path("in.csv").write_text("question,passage\ngood,the movie\n")
    assert "query" in cli("verify", folder, "--input", "in.csv", status=1).err
