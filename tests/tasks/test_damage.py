"""Damaged weights never give a result, and whole ones are not read at every start."""

import os
import shutil
import time
from types import SimpleNamespace

import pytest

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.stored import cache, changes, checksums
from tests.cli.conftest import cli  # noqa: F401

pytestmark = pytest.mark.usefixtures("empty_cache")


def let_the_clock_step():
    time.sleep(0.03)


def zero_a_block(file):
    """In place, and with the size and the modification time kept."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.seek(before.st_size // 2)
        opened.write(bytes(min(4096, before.st_size // 4)))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def start_again(model):
    """With nothing but what another process would know."""
    let_the_clock_step()
    checksums._notes_of_process.clear()
    return amx.Classifier(model).predict("good")


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported("classifier").folder, tmp_path / "folder")


@pytest.fixture
def reads(monkeypatch):
    """The files that have been hashed."""
    names, sha256 = [], checksums._sha256
    monkeypatch.setattr(checksums, "_sha256", lambda file: names.append(file.name) or sha256(file))
    return names


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx"])
def test_a_users_folder_is_refused_wherever_it_is_opened(folder, name, cli, tmp_path):  # noqa: F811
    start_again(folder)
    zero_a_block(folder / name)
    message = f"{name} does not match its checksum"
    for open_it in (
        lambda: amx.Classifier(folder),
        lambda: amx.create_app([folder]),
        lambda: amx.InferenceSession(folder / "model.onnx"),
        lambda: amx.optimize_model(folder, tmp_path / "optimized"),
    ):
        with pytest.raises(ValueError, match=message):
            open_it()
    (tmp_path / "in.csv").write_text("text\ngood\n")
    for arguments in (["good"], ["--input", "in.csv", "-o", "out.csv"]):
        assert message in cli("classify", folder, *arguments, status=1).err
    assert not (tmp_path / "out.csv").exists()


def test_an_entry_is_made_again_whichever_file_is_damaged(exported, caplog):
    checkpoint = exported("classifier").checkpoint
    expected = start_again(checkpoint)
    for name in ("model.onnx_data", "tokenizer.json", "config.json"):
        start_again(checkpoint)
        (entry,) = cache.entries()
        zero_a_block(entry.folder / name)
        assert start_again(checkpoint) == expected
    assert caplog.text.count("is damaged, and is made again") == 3


def test_a_damaged_entry_that_cannot_be_made_again_is_named(exported):
    checkpoint = exported("classifier").checkpoint
    start_again(checkpoint)
    for lock in cache.cache_folder().glob(".*.lock"):  # A read-only cache, even to root.
        lock.unlink()
        lock.mkdir()
    start_again(checkpoint)
    zero_a_block(cache.entries()[0].folder / "model.onnx_data")
    with pytest.raises(RuntimeError, match=r"is damaged\. Cannot write to the cache"):
        start_again(checkpoint)


def test_later_starts_read_nothing_and_leave_a_folder_alone(folder, exported, reads):
    models, before = [folder, exported("classifier").checkpoint], sorted(folder.iterdir())
    for model in models * 2:
        start_again(model)
    assert str(folder / "model.onnx_data") in reads
    reads.clear()
    for model in models:
        start_again(model)
    assert reads == []
    assert sorted(folder.iterdir()) == before


def test_where_no_note_can_be_written_a_process_reads_once(folder, reads, tmp_path):
    (tmp_path / "cache").write_text("Not even root can make a folder in a file.")
    start_again(folder)
    amx.Classifier(folder)
    assert reads.count(str(folder / "model.onnx_data")) == 1
    zero_a_block(folder / "model.onnx_data")
    with pytest.raises(ValueError, match="checksum"):
        amx.Classifier(folder)


def test_data_is_on_the_disk_before_its_digest_is_noted(folder, monkeypatch):
    events, file = [], folder / "model.onnx_data"
    monkeypatch.setattr(os, "fsync", lambda opened: events.append(("sync", opened.name)))
    monkeypatch.setattr(checksums, "write_note", lambda key, _: events.append(("note", key)))
    let_the_clock_step()
    checksums.digest(file)
    assert events == [("sync", str(file)), ("note", str(file))]


@pytest.mark.parametrize(("ctime", "age"), [(10**9 + 1, 10**6), (10**9, 10**9)])
def test_a_write_within_a_step_of_the_clock_is_seen(folder, monkeypatch, ctime, age):
    monkeypatch.setattr(changes, "fingerprint", lambda _: changes.Fingerprint(1, 1, ctime, ctime))
    monkeypatch.setattr(checksums, "time", SimpleNamespace(time_ns=lambda: ctime + age))
    before = checksums.digest(folder / "model.onnx_data")
    zero_a_block(folder / "model.onnx_data")
    assert checksums.digest(folder / "model.onnx_data") != before


def test_what_only_a_full_read_finds_is_known_from_then_on(folder, monkeypatch):
    unchanging = changes.Fingerprint(1, 1, 1, 1)  # As on a failing disk.
    monkeypatch.setattr(changes, "fingerprint", lambda _: unchanging)
    start_again(folder)
    zero_a_block(folder / "model.onnx_data")
    let_the_clock_step()
    assert checksums.check_weights(folder)
    with pytest.raises(ValueError, match="checksum"):
        checksums.check_weights(folder, reread=True)
    with pytest.raises(ValueError, match="checksum"):
        start_again(folder)
