"""Jobs that were interrupted under each version of the record must resume. Never write these again.

Each stopped after four rows, on a stored model, whose files then had the time 0.
"""

import json
import os
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook

from onnxruntime_ep_amx.jobs.scoring import Scoring

STORED = Path(__file__).with_name("interrupted")
SCORE = re.compile(r"-?\d\.\d+(?:e-\d+)?")
COMMANDS = {
    "out": ["classify", "model"],
    "extras": ["classify", "model", "--top-k", 2, "--mark-truncated"],
    "embed": ["embed", "models/embedder", "--instruction", "Find"],
    "cut": ["embed", "models/embedder", "--max-tokens", 3],
    "rerank": ["rerank", "models/reranker", "why", "--column", "text"],
    "tag": ["tag", "models/tagger"],
    "labels": ["classify", "models/generator", "--template", "{text}:", "--labels", "good,bad"],
}


@pytest.fixture
def job(cli):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    shutil.copytree(STORED.parents[1] / "models/format_1/bf16", "model")
    shutil.copytree(STORED.parents[1] / "generation/format_3/generator", "models/generator")
    for file in Path().glob("model*/**/*"):
        os.utime(file, ns=(0, 0))

    def run(input, output, *flags, command=None, **expected):
        command = command or COMMANDS.get(Path(output).stem, COMMANDS["out"])
        return cli(*command, "--input", input, "-o", output, *flags, **expected)

    return run


@pytest.fixture
def resume(job, monkeypatch):
    """Returns how many texts that scored, and what it said, if the output is that of one run."""

    def run(input, output, command=None):
        whole, computed, score = Path(Path(output).name), [], Scoring.score
        job(input, whole, command=command)
        monkeypatch.setattr(
            Scoring, "score", lambda *given: computed.extend(given[-1]) or score(*given)
        )
        said = job(input, output, "--resume", command=command).err
        assert not list(Path().glob(f"{output}.*"))
        (resumed, its_numbers), (expected, numbers) = map(spelling_and_scores, [output, whole])
        assert resumed == expected
        assert its_numbers == pytest.approx(numbers, abs=0.01)  # Another back end may have begun.
        return len(computed), said

    return run


def spelling_and_scores(name):
    path = Path(name)
    if path.suffix == ".parquet":
        text = f"{pq.read_schema(path)} {pq.read_table(path).to_pylist()}"
    elif path.suffix == ".xlsx":
        text = str(CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python())
    else:
        text = path.read_bytes().decode()
    return SCORE.sub("#", text), list(map(float, SCORE.findall(text)))


@pytest.mark.parametrize(
    ("input", "output"),
    [
        *(
            (f"in.{suffix}", f"{version}/{name}.{suffix}")
            for version in (1, 2, 3)
            for name in ("out", "embed", "rerank")
            for suffix in ("csv", "jsonl", "parquet")
        ),
        ("in.txt", "1/lines.parquet"),
        ("in.csv", "2/extras.csv"),
        ("in.csv", "2/extras.parquet"),
        ("in.csv", "3/out.xlsx"),
        ("types.parquet", "1/types.jsonl"),  # These spelled NaN and bytes in another way.
        ("types.parquet", "2/types.jsonl"),
    ],
)
def test_a_stored_job_keeps_its_results(resume, input, output):
    computed, said = resume(input, output)
    assert computed == 2
    assert "scoring again" not in said


@pytest.mark.parametrize(
    ("input", "output", "texts", "message"),
    [
        ("crlf.csv", "1/misread.csv", 4, "misread a text: scoring again from row 3"),
        ("types.parquet", "1/cut.jsonl", 3, "long texts in another way: scoring again from row 4"),
        ("types.parquet", "2/cut.jsonl", 3, "long texts in another way: scoring again from row 4"),
        ("in.jsonl", "2/tag.jsonl", 5, "entities in another way: scoring again from row 1"),
        ("in.jsonl", "2/labels.jsonl", 5, "without a space before them: scoring again from row 1"),
    ],
)
def test_rows_that_would_get_other_results_are_scored_again(resume, input, output, texts, message):
    computed, said = resume(input, output)
    assert computed == texts
    assert message in said


@pytest.mark.parametrize("output", ["1/embed.csv", "2/embed.parquet", "2/rerank.jsonl"])
def test_a_model_that_was_exported_again_scores_every_row_again(resume, exported, output):
    task, _, *flags = COMMANDS[Path(output).stem]
    folder = exported({"embed": "embedder", "rerank": "reranker"}[task]).folder
    computed, said = resume(f"in{Path(output).suffix}", output, [task, folder, *flags])
    assert computed == 5
    assert "exported again since: scoring again from row 1" in said


def test_a_checkpoints_new_export_in_the_cache_scores_every_row_again(resume, exported):
    os.utime("2/out.csv.resume", (2**32, 2**32))
    assert resume("in.csv", "2/out.csv", ["classify", exported("classifier").checkpoint])[0] == 5


def test_a_migration_can_be_stopped_before_its_last_step(job, resume, monkeypatch):
    replace = Path.replace

    def stopping(staged, target):
        if "migrated" in staged.name:
            raise KeyboardInterrupt
        return replace(staged, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping)
        job("types.parquet", "2/types.jsonl", "--resume", status=130)
    assert resume("types.parquet", "2/types.jsonl")[0] == 2


@pytest.mark.parametrize("version", [1, 2, 3])
def test_another_job_cannot_continue_a_stored_one(job, version):
    output = Path(f"{version}/out.csv")
    for file in shutil.copytree(
        STORED.parents[1] / "models/format_1/int8", Path("other")
    ).iterdir():
        os.utime(file, ns=(0, 0))
    before, resuming = output.read_bytes(), ["in.csv", output, "--resume"]
    assert "another scores" in job(*resuming, "--scores", status=1).err
    assert "another model" in job(*resuming, command=["classify", "other"], status=1).err
    Path("in.csv").write_text("id,text\n1,bad\n")
    assert "another input" in job(*resuming, status=1).err
    assert json.loads(Path(f"{output}.resume").read_text())["rows"] == 4
    assert output.read_bytes() == before
