import json
import os
import resource
import select
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def command(exported, classify):
    program = Path(sys.executable).with_name("ort-amx")
    return [program, "classify", exported("classifier").folder, "--input", "-"]


@pytest.fixture
def piped(classify, monkeypatch):
    def run(content, *flags, **expected):
        reader, writer = os.pipe()
        with os.fdopen(writer, "w") as pipe:
            pipe.write(content)
        with os.fdopen(reader) as pipe:
            monkeypatch.setattr(sys, "stdin", pipe)
            return classify("--input", "-", *flags, **expected)

    return run


@pytest.mark.parametrize(
    ("header", "row", "flags"),
    [
        ("", "café{}", []),
        ("id,text\n", "1,café{}", ["--column", "text"]),
        ("", '{{"text": "café{}"}}', ["--column", "text"]),
    ],
)
def test_a_pipe_is_scored_as_it_arrives_in_utf_8(command, header, row, flags):
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "LC_ALL": "C"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, *flags], env=environment, **pipes) as job:
        job.stdin.write(header.encode())
        for number in range(2):
            job.stdin.write(f"{row.format(number)}\n".encode())
            shown = b""
            while f"café{number}".encode() not in shown:
                assert select.select([job.stdout], [], [], 120)[0]
                shown += (more := job.stdout.read(4096))
                assert more
        job.stdin.close()
        assert job.wait() == 0


def test_a_pipes_rows_before_a_bad_one_are_kept_and_it_resumes(piped):
    good, flags = '{"text": "good"}\n' * 3, ["--column", "text", "-o", "out.jsonl"]
    assert "line 4" in piped(good + "null\n", *flags, status=1).err
    assert "another input" in piped('{"text": "a"}\n' * 4, *flags, "--resume", status=1).err
    piped(good + '{"text": "bad"}\n', *flags, "--resume")
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["text"] for row in rows] == ["good"] * 3 + ["bad"]


def test_a_pipes_late_keys_reach_a_file_and_stop_a_table_on_the_screen(piped, monkeypatch):
    monkeypatch.setattr("onnxruntime_ep_amx.jobs.reading._PIPE_HEAD_ROWS", 1)
    content = '{"text": "a"}\n{"text": "b", "late": 1}\n'
    piped(content, "--column", "text", "-o", "out.csv")
    assert Path("out.csv").read_text().startswith("text,late,label")
    stopped = piped(content, "--column", "text", status=1)
    assert "line 2 has the key 'late'" in stopped.err
    assert stopped.out.splitlines()[1].startswith("a\t")
    assert '"late": 1' in piped(content, "--column", "text", "--output-format", "jsonl").out


def test_redirected_input_is_not_overwritten(classify, monkeypatch):
    Path("same.csv").write_text("text\ngood\n")
    with Path("same.csv").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "is the input" in classify("--input", "-", "-o", "same.csv", status=1).err
        assert classify("--input", "-", "--column", "text").out == classify("good").out


def test_a_full_temporary_folder_is_named(command, tmp_path):
    result = subprocess.run(
        [*command, "-o", "out.parquet"],
        input=b"good\n" * 10_000,
        capture_output=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert f"Cannot copy standard input to {tmp_path}" in result.stderr.decode()
