"""A checkpoint in place of an exported folder."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import export
from onnxruntime_ep_amx.stored import cache
from tests.support.checkpoints import edit_config, make_checkpoint


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def exports(monkeypatch):
    calls, export_model = [], export.export_model

    def counting(*arguments, **options):
        calls.append(arguments)
        return export_model(*arguments, **options)

    monkeypatch.setattr(export, "export_model", counting)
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
