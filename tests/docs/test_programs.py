"""Every program in examples/, and the examples of the pages on labels and frameworks.

A tiny model stands in where a program would export or train a language model.
"""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from tests.conftest import SMOLLM2
from tests.support.checkpoints import make_checkpoint
from tests.support.pages import ROOT, snippets

TICKETS = """\
text,team
I was charged twice this month.,billing
Please send me an invoice.,billing
The price on my bill is wrong.,billing
Where is my order?,delivery
The courier left no parcel.,delivery
My package came a week late.,delivery
I forgot my password.,accounts
I cannot sign in.,accounts
My login code never works.,accounts
My parcel has not been delivered.,
How do I reset my password?,
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a copy of the program, as one writes beside itself, and gives what it printed."""

    def run(name, *arguments):
        program = shutil.copytree(ROOT / "examples", Path("examples")) / f"{name}.py"
        monkeypatch.setattr(sys, "argv", [str(program), *arguments])
        runpy.run_path(str(program), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_no_program_is_missed():
    programs = {file.stem for file in (ROOT / "examples").glob("*.py")}
    assert {name for name in programs if f"test_{name}" not in globals()} == set()


def test_triage(run):
    Path("tickets.csv").write_text(TICKETS)
    accuracy, *tickets = run("triage", "tickets.csv").splitlines()
    assert accuracy.startswith("Right on ")
    assert [line.split()[0] for line in tickets] == ["delivery", "accounts"]


def test_demo(run):
    make_checkpoint(SMOLLM2, head="causal")
    printed = run("demo")
    assert "two times for one coffee?\n          If a payment appears twice" in printed
    assert printed.count("positive  ") + printed.count("negative  ") == 6


def test_banking77(run):
    make_checkpoint(SMOLLM2, head="causal")
    Path("train.csv").write_text("text,category\ngood,up\nyes,up\nbad,down\nno,down\n")
    template = run("banking77", "train.csv", "trained").split('"')[1]
    classifier = amx.Classifier(amx.export_model("trained", "out", template=template))
    assert [each.label for each in classifier.predict(["yes", "bad"])] == ["up", "down"]


def test_tickets(run):
    assert "order: int64" in run("tickets")
    rows = pq.read_table("tickets.parquet").to_pylist()
    assert [(row["customer"], row["order"]) for row in rows] == [
        ("Maria Rossi", 4471),
        ("John Okafor", 90210),
        ("Yuki Sato", 312),
    ]


def test_search(run):
    Path("notes/old").mkdir(parents=True)
    Path("notes/cats.txt").write_text("Cats purr when they are content.")
    Path("notes/old/science.MD").write_text("# Elements\n\nRadium was discovered by Marie Curie.\n")
    answer, quote = run("search", "notes", "Who discovered radium?").splitlines()
    assert answer.startswith("'Marie Curie'")
    assert quote == "notes/old/science.MD:3: 'Radium was discovered by Marie Curie.'"


def test_redact(run):
    Path("letter.txt").write_bytes(b"Marie Curie left Warsaw.\r\nShe never came back.\r\n")
    run("redact", "letter.txt", "out.txt")
    assert Path("out.txt").read_bytes() == b"[PER] left [LOC].\r\nShe never came back.\r\n"


def python(page):
    exec("\n".join(code for kind, code in snippets(page) if kind == "python"), {})


def test_the_page_on_labels(capsys):
    python("docs/labels.md")
    assert capsys.readouterr().out.split() == ["delivery", "1.0", "delivery", "card"]
    Path("labelled.csv").write_text(TICKETS)
    script = "".join(code for kind, code in snippets("docs/labels.md") if kind == "sh")
    printed = subprocess.check_output(["sh", "-ec", script], text=True)
    assert (printed.count("\tdelivery\t"), "on 9 held-out texts" in printed) == (2, True)


def test_the_page_on_frameworks(capsys):
    python("docs/frameworks.md")
    assert capsys.readouterr().out == "Air scatters blue light.\n" * 2
