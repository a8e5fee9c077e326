"""A checkpoint in place of an exported folder."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import export
from onnxruntime_ep_amx.stored import cache
from tests.support.checkpoints import declare_mean_pooling, edit_config, make_checkpoint

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def exports(monkeypatch):
    calls, write_export = [], export.write_export

    def counting(*arguments, **options):
        calls.append(arguments)
        return write_export(*arguments, **options)

    monkeypatch.setattr(export, "write_export", counting)
    return calls


@pytest.fixture
def checkpoint(tmp_path):
    return make_checkpoint(tmp_path / "checkpoint", "bert")


def test_it_is_exported_once_and_again_when_it_changes(checkpoint, tmp_path, exports):
    first = amx.Classifier(checkpoint).predict("good")
    (checkpoint / "results.csv").write_text("not part of the model")
    assert amx.Classifier(str(checkpoint)).predict("good") == first
    assert len(exports) == 1

    make_checkpoint(checkpoint, "bert", seed=1)
    changed = amx.Classifier(checkpoint).predict("good")
    assert changed != first
    assert changed == amx.Classifier(amx.export_model(checkpoint, tmp_path / "out")).predict("good")
    assert len(cache.entries()) == 1


def test_files_are_watched_wherever_they_lie_and_whether_or_not_they_were_there(tmp_path, exports):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", "bert", "none")
    declare_mean_pooling(checkpoint)
    (checkpoint / "1_Pooling").rename(checkpoint / "pooling[1]")
    modules = checkpoint / "modules.json"
    modules.write_text(modules.read_text().replace("1_Pooling", "pooling[1]"))
    added = checkpoint / "config_sentence_transformers.json"
    prompts = json.dumps({"prompts": {"query": "Query: "}, "default_prompt_name": "query"})
    before = amx.Embedder(checkpoint).encode("the movie was good")
    for change in (
        lambda: edit_config(checkpoint, "pooling[1]/config.json", pooling_mode="cls"),
        lambda: added.write_text(prompts),
        added.unlink,
    ):
        change()
        after = amx.Embedder(checkpoint).encode("the movie was good")
        assert not np.array_equal(after, before)
        fresh = amx.export_model(checkpoint, tmp_path / "out")
        assert np.array_equal(after, amx.Embedder(fresh).encode("the movie was good"))
        before = after
    assert len(cache.entries()) == 1


def test_a_copy_of_the_same_bytes_is_no_change(checkpoint, tmp_path, exports):
    """As when an image's layers are unpacked."""
    expected = amx.Classifier(checkpoint).predict("good")
    for folder in (checkpoint, tmp_path / "cache"):
        shutil.copytree(folder.rename(tmp_path / f"old-{folder.name}"), folder)
    (checkpoint / "eval_results.json").write_text("{}")
    assert amx.Classifier(checkpoint).predict("good") == expected
    assert len(exports) == 1


def test_a_change_during_the_export_leaves_no_entry(checkpoint, monkeypatch):
    save_model = export.writing.save_model

    def save_as_training_goes_on(*arguments):
        make_checkpoint(checkpoint, "bert", seed=1)
        return save_model(*arguments)

    monkeypatch.setattr(export.writing, "save_model", save_as_training_goes_on)
    with pytest.raises(RuntimeError, match="changed while it was being exported"):
        amx.Classifier(checkpoint)
    assert cache.entries() == []


def test_a_change_removes_the_entries_of_other_tasks(checkpoint):
    amx.Embedder(checkpoint)
    edit_config(checkpoint, layer_norm_eps=1e-3)
    amx.Classifier(checkpoint)
    assert [entry.facts["task"] for entry in cache.entries()] == ["classify"]


def test_each_task_has_an_entry_of_its_own(checkpoint):
    assert amx.Embedder(checkpoint).encode("good").shape == (1, 72)
    assert len(amx.Classifier(checkpoint).labels) == 3
    assert {entry.facts["task"] for entry in cache.entries()} == {"embed", "classify"}


@pytest.mark.parametrize("file", ["model.onnx_data", "tokenizer.json", "cached.json"])
def test_an_entry_that_was_cut_short_is_made_again(checkpoint, file):
    expected = amx.Classifier(checkpoint).predict("good")
    (entry,) = cache.entries()
    os.truncate(entry.folder / file, 10)
    assert amx.Classifier(checkpoint).predict("good") == expected


def test_a_refused_checkpoint_leaves_no_entry(checkpoint):
    edit_config(checkpoint, model_type="t5")
    with pytest.raises(ValueError, match="t5"):
        amx.Classifier(checkpoint)
    assert cache.entries() == []


def test_a_cache_that_cannot_be_written_is_named(checkpoint, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(RuntimeError, match="XDG_CACHE_HOME"):
        amx.Classifier(checkpoint)


def test_of_processes_that_start_together_one_exports(checkpoint):
    command = [Path(sys.executable).with_name("ort-amx"), "classify", checkpoint, "good"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([*command, "--threads", "1"], **pipes) for _ in range(3)]
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0, 0, 0], errors
    assert len(set(outputs)) == 1
    assert sum("Exporting" in error for error in errors) == 1


def test_a_hub_name_then_works_offline_and_without_the_exporter(monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = amx.Embedder(name).encode("good")
    monkeypatch.setattr(socket, "socket", None)
    assert np.array_equal(amx.Embedder(name).encode("good"), expected)
    program = f"import sys, onnxruntime_ep_amx as amx; amx.Embedder({name!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "onnxscript", "huggingface_hub"} & set(modules)
