"""Jobs that were interrupted under each version of the record must resume. Never write these again.

Each stopped after four rows, on the stored model, whose files then had the time 0.
"""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from onnxruntime_ep_amx.running.model import Model

STORED = Path(__file__).with_name("interrupted")
READERS = {
    ".csv": lambda name: pd.read_csv(name, dtype={"id": str}),
    ".jsonl": lambda name: pd.read_json(name, lines=True),
    ".parquet": pd.read_parquet,
}


@pytest.fixture
def job(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    for file in shutil.copytree(
        STORED.parents[1] / "models/format_1/bf16", Path("model")
    ).iterdir():
        os.utime(file, ns=(0, 0))
    return lambda *flags, **expected: cli("classify", "model", "--input", *flags, **expected)


@pytest.mark.parametrize(
    ("input", "output", "texts_left"),
    [
        *(
            (f"in.{it}", f"{version}/out.{it}", 2)
            for it in ("csv", "jsonl", "parquet")
            for version in (1, 2)
        ),
        ("in.txt", "1/lines.parquet", 2),
        ("crlf.csv", "1/misread.csv", 4),  # Its third text was changed, and is scored again.
    ],
)
def test_a_stored_job_resumes(job, monkeypatch, input, output, texts_left):
    suffix = Path(output).suffix
    job(input, "-o", f"whole{suffix}")
    computed, run = [], Model.run
    monkeypatch.setattr(
        Model, "run", lambda self, rows, keep: computed.extend(rows) or run(self, rows, keep)
    )
    job(input, "-o", output, "--resume")
    assert len(computed) == texts_left
    assert not list(Path().glob(f"{output}.*"))
    # The stored scores may be from another back end.
    resumed, whole = map(READERS[suffix], [output, f"whole{suffix}"])
    pd.testing.assert_frame_equal(resumed, whole, atol=0.01)


def test_another_job_cannot_continue_a_stored_one(job):
    resume = ["in.csv", "-o", "1/out.csv", "--resume"]
    assert "another scores" in job(*resume, "--scores", status=1).err
    Path("in.csv").write_text("id,text\n1,bad\n")
    assert "another input" in job(*resume, status=1).err
    assert json.loads(Path("1/out.csv.resume").read_text())["rows"] == 4
