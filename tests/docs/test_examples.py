"""The examples of the README and docs/api.md, as they stand, on the models that they name.

A tiny model stands in for one that is large, or the reader's own.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.declaring import CHAT_TEMPLATE
from tests.support.folders import exported  # noqa: F401
from tests.support.pages import snippets

README, API = snippets("README.md"), snippets("docs/api.md")
GENERATE, EMBED, SERVE = (code for kind, code in README if kind == "sh")
JOBS, SESSION = (code for kind, code in README if kind == "python")
# The last needs Ray, and so is run by tests/cli/test_ray.py.
CLASSES, ENTITIES, ANSWERS, CONVERSATION, _ = (code for _, code in API)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def shell(script):
    return subprocess.check_output(["sh", "-ec", script], text=True)


def python(code):
    names = {"amx": amx}
    exec(code, names)
    return names


def test_no_example_is_missed():
    assert {kind for kind, _ in README} == {"sh", "python"}


def test_generate():
    install, command = GENERATE.splitlines()
    assert install.startswith("pip install")  # `make check-install` does that.
    assert "Paris" in shell(command)


def test_a_file_job_and_the_server_give_one_vector(monkeypatch):
    Path("questions.csv").write_text("text\nWhy is the sky blue?\n")
    shell(EMBED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = SERVE.replace(" &", f" --port {port} &").replace(":8000", f":{port}")
    monkeypatch.setenv("no_proxy", "localhost")
    served = json.loads(shell(f"trap 'kill $!' EXIT\n{script}"))
    (written,) = pq.read_table("vectors.parquet")["embedding"].to_pylist()
    assert served == [pytest.approx(written, abs=1e-7)]


def test_the_jobs_print_what_their_comments_say(capsys):
    python(JOBS)
    promised = [line.split("  # ")[1] for line in JOBS.splitlines() if line.startswith("print")]
    assert capsys.readouterr().out.splitlines() == promised


def test_session(exported):  # noqa: F811
    shutil.copytree(exported("classifier").folder, ".", dirs_exist_ok=True)
    assert python(SESSION)["session"].get_outputs()[0].name == "logits"


def test_the_task_classes(capsys):
    embedder = make_checkpoint("Qwen/Qwen3-Embedding-0.6B", head="none", closing_token=True)
    assert str(embedder) in CLASSES
    names = python(CLASSES)
    assert capsys.readouterr().out.split()[::2] == ["POSITIVE", "NEGATIVE"]
    assert names["scores"][0] > names["scores"][1]
    assert names["similarities"].shape == (1, 2)


def test_schemas_tools_and_many_prompts():
    page = snippets("docs/structured.md")
    names = python("".join(code for kind, code in page if kind == "python"))
    assert names["answer"].capital == "Paris"
    assert names["reply"].tool_calls == [("weather", {"city": "Paris"})]
    assert "Nile" in names["replies"][1]


def test_entities(capsys):
    python(ENTITIES)
    assert capsys.readouterr().out == "PER Marie Curie\nLOC Warsaw\n['[PER] left Warsaw.']\n"


def test_answers(capsys):
    python(ANSWERS)
    assert ANSWERS.rstrip().endswith(f"# {capsys.readouterr().out.strip()}")


def test_a_conversation():
    folder = make_checkpoint("reward-model", num_labels=1)
    edit_config(folder, "tokenizer_config.json", chat_template=CHAT_TEMPLATE)
    assert len(python(CONVERSATION)["reward"].logits) == 1
