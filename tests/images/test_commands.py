"""`classify`, `embed` and `verify` on files and folders of images, and the manual's examples."""

import csv
import io
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.jobs.writing import OutputFile
from tests.support.images import picture
from tests.support.pages import snippets

GOOD = ["photos/2.jpg", "photos/10.PNG", "photos/cats/é 1.webp"]


@pytest.fixture(autouse=True)
def photos(cli):
    Path("photos/cats").mkdir(parents=True)
    for seed, name in enumerate(GOOD):
        picture(80, 50, seed).save(name)
    Path("photos/3.jpg").write_bytes(Path(GOOD[0]).read_bytes()[:-300])
    Path("photos/._2.jpg").touch()
    Path("photos/notes.txt").touch()
    Path("photos/cats/up").symlink_to("..")


def table(text):
    return list(csv.DictReader(io.StringIO(text), delimiter="\t"))


def test_a_folder_with_a_damaged_image(cli, vit, classifier):
    result = cli("classify", vit, "photos")
    damaged = (rows := table(result.out)).pop(1)
    assert [row["image"] for row in rows] == GOOD and not any(row["error"] for row in rows)
    expected = [each.score for each in classifier.predict(GOOD)]
    assert [float(row["score"]) for row in rows] == pytest.approx(expected)
    assert not damaged["label"] and damaged["error"].startswith("photos/3.jpg is damaged")
    assert damaged["error"] in result.err and "photos/notes.txt" in result.err
    assert "taken as a text" not in cli("classify", vit, GOOD[0]).err
    assert cli("classify", vit, "--input", "photos").out == result.out
    assert table(cli("classify", vit, "--input", "photos/[12]*").out) == rows[:2]


def test_a_table_names_the_files(cli, dinov2, embedder):
    Path("in.csv").write_text(f"id,file\na,{GOOD[2]}\nb,gone.jpg\nc,\nd, {GOOD[0]} \n")
    said = cli("embed", dinov2, "--input", "in.csv", "--column", "file", "-o", "out.parquet").err
    a, b, c, d = pq.read_table("out.parquet").to_pylist()
    assert [a["embedding"], d["embedding"]] == embedder.encode(GOOD[::-2]).tolist()
    assert (b["embedding"], b["error"], c["error"]) == (None, "gone.jpg is no file", None)
    assert "line 3 of in.csv: gone.jpg is no file" in said


def test_a_classifier_embeds_and_a_name_need_not_be_utf_8(cli, vit):
    shutil.copy(GOOD[0], name := os.fsdecode(b"caf\xe9.jpg"))
    first, second = map(json.loads, cli("embed", vit, GOOD[0], name).out.splitlines())
    assert second == first | {"image": name} and len(first["embedding"]) == 72


def test_a_job_resumes(cli, vit, monkeypatch):
    job, append = ["classify", vit, "--input", "photos", "--top-k", 2], OutputFile.append

    def interrupted(self, data, rows):
        if self.rows:
            raise SystemExit(3)
        append(self, data, rows)

    with monkeypatch.context() as patch:
        patch.setattr("onnxruntime_ep_amx.jobs.scoring.Scoring.window_tokens", lambda _: 72)
        patch.setattr(OutputFile, "append", interrupted)
        cli(*job, "-o", "out.tsv", status=3)
    assert len(table(Path("out.tsv").read_text())) == 2
    cli(*job, "-o", "out.tsv", "--resume")
    assert Path("out.tsv").read_text() == cli(*job).out


def test_mistakes(cli, vit):
    Path("empty").mkdir()
    for arguments, message in [
        (["gone.jpg"], "no file or folder gone.jpg"),
        (["empty"], "no file in empty that ends in .jpg"),
        (["--input", "empty"], "no file in empty that ends in .jpg"),
        (["in.csv"], "use --input in.csv"),
        (["photos", "--labels", "a,b"], "--labels does not apply"),
        (["photos", "--max-tokens", 5], "max_tokens does not apply"),
    ]:
        assert message in cli("classify", vit, *arguments, status=1).err


@pytest.mark.parametrize("family", ["vit", "dinov2"])
def test_verify_sees_other_preprocessing(cli, family, request):
    source = shutil.copytree(request.getfixturevalue(family), Path("source"))
    verify = ["verify", request.getfixturevalue(family), "--input", "photos"]
    result = cli(*verify)
    assert "Rows compared:         3" in result.out and "photos/3.jpg is damaged" in result.err
    file = source / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": 0}))
    assert "past the tolerance" in cli(*verify, "--checkpoint", source, status=1).err


def test_the_manual(cli, vit, dinov2):
    Path("google").mkdir(), Path("facebook").mkdir()
    Path("google/vit-base-patch16-224").symlink_to(vit)
    Path("facebook/dinov2-small").symlink_to(dinov2)
    for name in ("cat.jpg", "dog.png"):
        picture(50, 50).save(name)
    Path("products.csv").write_text("photo\ncat.jpg\n")
    (_, python), (_, commands) = snippets("docs/images.md")
    exec(python, names := {"amx": amx})
    assert np.shape(names["vectors"]) == (2, 72)
    for line in commands.splitlines():
        cli(*shlex.split(line)[1:])
