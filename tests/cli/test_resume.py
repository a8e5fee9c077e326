import itertools
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from onnxruntime_ep_amx.jobs.rows import Row
from onnxruntime_ep_amx.jobs.scoring import Scoring, score_here
from onnxruntime_ep_amx.jobs.writing import OutputFile, open_output
from onnxruntime_ep_amx.running.model import Model

# The third window is half written when the process dies.
KILLED_WHILE_WRITING = """if True:
    import os, signal
    from onnxruntime_ep_amx.cli import main
    from onnxruntime_ep_amx.jobs.writing import OutputFile

    from onnxruntime_ep_amx.jobs import scoring

    scoring._MOST_BATCHES_PER_WINDOW = 1
    append = OutputFile.append

    def dying(self, text, rows):
        if self.rows < 512:
            return append(self, text, rows)
        with self.growing.open("ab") as file:
            file.write(text[: len(text) // 2])
        os.kill(os.getpid(), signal.SIGKILL)

    OutputFile.append = dying
    main()
"""


@pytest.fixture
def job(classify, small_windows):
    Path("in.csv").write_text("id,text\n" + "".join(f'{n},"good\n{n}"\n' for n in range(1000)))
    return lambda *flags, **expected: classify("--input", "in.csv", *flags, **expected)


@pytest.fixture
def interrupted(job, monkeypatch):
    """out.csv, stopped by Ctrl-C after two windows."""
    calls, append = itertools.count(), OutputFile.append

    def interrupting(*arguments):
        append(*arguments)
        if next(calls) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "append", interrupting)
        assert "--resume" in job("-o", "out.csv", status=130).err
    return Path("out.csv").read_text()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_killed_job_computes_only_the_rest(job, exported, suffix, monkeypatch):
    arguments = ["classify", exported("classifier").folder, "--input", "in.csv"]
    command = [sys.executable, "-c", KILLED_WHILE_WRITING, *arguments, "-o", f"out.{suffix}"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    job("-o", f"whole.{suffix}")

    computed, run = [], Model.run
    monkeypatch.setattr(
        Model, "run", lambda self, rows, keep: computed.extend(rows) or run(self, rows, keep)
    )
    job("-o", f"out.{suffix}", "--resume")
    assert len(computed) == 1000 - 512
    assert Path(f"out.{suffix}").read_bytes() == Path(f"whole.{suffix}").read_bytes()
    assert len(list(Path().iterdir())) == 3


def test_finished_rows_are_there_and_are_not_overwritten_by_mistake(job, interrupted):
    assert interrupted.count("good") == 512
    assert job().out.startswith(interrupted)
    assert "add --resume" in job("-o", "out.csv", status=1).err
    assert Path("out.csv").read_text() == interrupted


def test_another_job_cannot_continue_it(job, cli, exported, interrupted):
    resume = ["-o", "out.csv", "--resume"]
    assert "another max_tokens" in job(*resume, "--max-tokens", 9, status=1).err
    assert "another column" in job(*resume, "--column", "id", status=1).err
    other = exported("prompted").folder
    assert "another model" in cli("classify", other, "--input", "in.csv", *resume, status=1).err
    Path("in.csv").write_text("id,text\n1,bad\n")
    assert "another input" in job(*resume, status=1).err
    assert Path("out.csv").read_text() == interrupted


def test_a_job_that_finished_no_row_is_simply_run_again(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Model, "run", fail_on_rows(Model.run))
        job("-o", "out.csv", status=1)
    job("-o", "out.csv")
    assert Path("out.csv").read_text() == job().out


def fail_on_rows(run):
    def failing(model, rows, keep):
        if rows:
            raise OSError("no")
        return run(model, rows, keep)

    return failing


def test_a_second_writer_is_refused_while_the_first_lives(job, interrupted):
    with open_output(Path("out.csv"), resume=True):
        assert "Another job is writing" in job("-o", "out.csv", "--resume", status=1).err
        assert Path("out.csv").read_text() == interrupted
    job("-o", "out.csv", "--resume")
    assert Path("out.csv").read_text() == job().out


def test_a_later_releases_record_is_refused(job, interrupted):
    record = Path("out.csv.resume")
    record.write_text(record.read_text().replace('"version": 3', '"version": 4'))
    assert "later release" in job("-o", "out.csv", "--resume", status=1).err


def test_a_copy_of_the_model_continues_it(job, cli, exported, interrupted):
    shutil.copytree(exported("classifier").folder, "copy", copy_function=shutil.copyfile)
    cli("classify", "copy", "--input", "in.csv", "-o", "out.csv", "--resume")
    assert Path("out.csv").read_text() == job().out


def test_cuts_are_reported_once_with_their_count(job):
    said = job("--max-tokens", 2).err
    assert [line for line in said.splitlines() if "truncated" in line] == [
        "Texts truncated to fit 2 tokens: 1,000"
    ]


def test_a_shortened_output_is_noticed(job, interrupted):
    Path("out.csv").write_text(interrupted[:100])
    assert "lost finished rows" in job("-o", "out.csv", "--resume", status=1).err


def test_the_next_window_is_tokenized_while_one_runs_and_no_more_is_read(exported, monkeypatch):
    scoring = Scoring.of("classify", exported("classifier").folder, threads=1)
    task, second_encoded = scoring.open(), threading.Event()
    encode, run = task.encode, task.run
    windows = ([Row([str(number)])] for number in itertools.count())

    def encoding(inputs, *options):
        if (inputs := list(inputs)) == [["1"]]:
            second_encoded.set()
        return encode(inputs, *options)

    def running(rows, keep):
        assert second_encoded.wait(timeout=120)
        return run(rows, keep)

    monkeypatch.setattr(task, "encode", encoding)
    monkeypatch.setattr(task, "run", running)
    next(score_here(scoring, task, windows))
    assert next(windows) == [Row(["2"])]
