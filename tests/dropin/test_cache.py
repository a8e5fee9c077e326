"""Whatever state the cache is in, a session opens and is right."""

import errno
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import onnx
import pytest

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.export import writing
from onnxruntime_ep_amx.stored import cache
from tests.dropin.models import assert_agrees, is_fused, ours, stock

PROGRAM = """
import sys
from tests.dropin.models import is_fused, ours
assert is_fused(ours(sys.argv[1]))
print("onnx" in sys.modules, "onnxruntime_ep_amx.graph_passes" in sys.modules)
"""


def start(path, root):
    command = [sys.executable, "-c", PROGRAM, path]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=root)


@pytest.fixture
def fusions(monkeypatch):
    """The graphs that the passes have been run on."""
    calls, fuse = [], writing.fuse
    monkeypatch.setattr(writing, "fuse", lambda *a, **k: calls.append(a) or fuse(*a, **k))
    return calls


def overwrite(path, offset, data):
    """In place, and with the size and the modification time kept."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_of_several_processes_fuses_and_the_next_imports_nothing(bert, request):
    cache.clear()
    processes = [start(bert, request.config.rootpath) for _ in range(3)]
    printed = [process.communicate()[0].split() for process in processes]
    assert sorted(passes for _, passes in printed) == ["False", "False", "True"]
    assert start(bert, request.config.rootpath).communicate()[0] == "False False\n"


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_never_served_from_the_old_entry(bert, external):
    model, file = onnx.load(bert), bert
    weights = next(x for x in model.graph.initializer if "pooler.dense.weight" in x.name).raw_data
    if external:
        file = bert.with_name("weights")
        onnx.save(model, bert, save_as_external_data=True, location=file.name)
    time.sleep(0.02)  # So that its digest is noted.
    before = ours(bert)
    time.sleep(0.02)  # A step of the file system's clock.
    overwrite(file, file.read_bytes().index(weights), bytes(len(weights) // 8 * 4))
    after = ours(bert)
    assert is_fused(after)
    assert_agrees(after, stock(bert))
    with pytest.raises(AssertionError):
        assert_agrees(before, stock(bert))


def test_a_copy_shares_the_entry(bert, fusions):
    assert is_fused(ours(bert))
    assert not fusions


@pytest.mark.parametrize("name", ["model.onnx_data", "model.onnx", "cached.json"])
def test_a_damaged_entry_is_made_again(bert, fusions, name):
    (entry,) = cache.entries()
    file = entry.folder / name
    overwrite(file, file.stat().st_size - 9, b"\x7f")
    for note in cache.cache_folder().glob(".notes/*"):
        note.write_bytes(note.read_bytes().replace(b"true", b"null"))
    session = ours(bert)
    assert is_fused(session)
    assert_agrees(session, stock(bert))
    assert len(fusions) == 1


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_older_graph_is_made_again(bert, fusions, monkeypatch, as_bytes):
    cache.clear()
    model = bert.read_bytes() if as_bytes else bert
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_native", SimpleNamespace(GRAPH_VERSION=_native.GRAPH_VERSION - 1))
        ours(model)
    for _ in range(2):
        assert_agrees(ours(model), stock(bert))
    assert len(fusions) == 2
    assert [entry.graph_version for entry in cache.entries()] == [_native.GRAPH_VERSION]


def test_a_refusal_is_remembered(bert, fusions, notices):
    model = onnx.load(bert)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[1].dim_value = 19
    for _ in range(2):
        assert_agrees(ours(model.SerializeToString()), stock(bert))
    assert len(fusions) == 1
    (notice,) = notices()
    assert "export it with dynamic batch and length" in notice


def test_a_cache_that_cannot_be_written(bert, monkeypatch, notices):
    monkeypatch.setenv("XDG_CACHE_HOME", str(bert))  # Not even root can make a folder in a file.
    assert_agrees(ours(bert), stock(bert))
    (notice,) = notices()
    assert "Cannot write to the cache" in notice


def test_a_full_disk_is_not_remembered(bert, monkeypatch, notices):
    def fill(model, folder):
        (folder / "model.onnx_data").write_bytes(b"a part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cache.clear()
    with monkeypatch.context() as patch:
        patch.setattr(writing, "save_model", fill)
        assert_agrees(ours(bert), stock(bert))
    assert "No space left" in notices()[0]
    assert not list(cache.cache_folder().rglob("model.onnx_data"))
    assert is_fused(ours(bert))
