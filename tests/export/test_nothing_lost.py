"""An export replaces one of our folders whole, or leaves everything as it was."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored import folder
from onnxruntime_ep_amx.stored.folder import replacing
from tests.support.checkpoints import make_checkpoint
from tests.support.reference import padded, random_rows
from tests.support.sessions import open_raw

INPUTS = padded(random_rows([5, 17]))


def contents(root):
    return {file.relative_to(root): file.read_bytes() for file in root.rglob("*") if file.is_file()}


def export_in_a_process(preamble, checkpoint, out):
    script = f"import os, sys\n{preamble}\nimport onnxruntime_ep_amx as amx\n"
    script += "amx.export_model(*sys.argv[1:], fuse=False)"
    command = [sys.executable, "-B", "-c", script, checkpoint, out]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def old(causal, out):
    """The contents of an earlier export in `out`."""
    return contents(export_model(causal, out, task="embed", fuse=False))


def test_exporting_again_replaces_the_model_and_keeps_the_users_files(causal, classifier, out):
    (causal / "chat_template.jinja").write_text("of the old tokenizer")
    export_model(causal, out, task="embed", fuse=False)
    (out / "results").mkdir()
    (out / "results/config.json").write_text("mine")
    (out / "latest").symlink_to("results")
    export_model(classifier, out, fuse=False)
    assert open_raw(out)(INPUTS).shape == (2, 3)
    assert (out / "latest/config.json").read_text() == "mine"
    assert not (out / "chat_template.jinja").exists()
    assert list(out.parent.glob("*out*")) == [out]


def test_the_output_may_be_empty_deep_linked_or_inside_the_source(classifier, tmp_path, out):
    out.mkdir()
    (tmp_path / "link").symlink_to(out)
    expected = contents(export_model(classifier, tmp_path / "a/b/c", fuse=False))
    for output in (out, tmp_path / "link", classifier / "onnx"):
        assert contents(export_model(classifier, output, fuse=False)) == expected
    assert (tmp_path / "link").is_symlink()


def test_a_foreign_folder_or_the_source_is_never_overwritten(
    classifier, causal, tmp_path, old, out
):
    nested = shutil.copytree(classifier, out / "checkpoint")
    before = contents(tmp_path)
    for source, output, cause in [
        (classifier, causal, "neither empty nor an exported model"),
        (classifier, causal / "config.json", "is a file"),
        (classifier, classifier, "holds the source"),
        (nested, out, "holds the source"),
    ]:
        with pytest.raises(AmxError, match=cause):
            export_model(source, output, fuse=False)
    with pytest.raises(RunError, match="Cannot write"):
        export_model(classifier, causal / "config.json/below", fuse=False)
    assert contents(tmp_path) == before


def test_the_current_directory_is_not_swapped_from_under_the_shell(classifier, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    with pytest.raises(AmxError, match="current directory"):
        export_model(classifier, ".", fuse=False)


@pytest.mark.parametrize(
    ("event", "subject"),
    [("open", "new/tokenizer.json"), ("ctypes.dlsym", "renameat2")],
    ids=["while writing", "just before the swap"],
)
def test_a_killed_export_leaves_the_old_model(classifier, out, old, event, subject):
    hook = (
        f"lambda e, args: e == {event!r} and {subject!r} in str(args) and os.kill(os.getpid(), 9)"
    )
    result = export_in_a_process(f"sys.addaudithook({hook})", classifier, out)
    assert result.returncode == -signal.SIGKILL
    assert contents(out) == old
    assert len(list(out.parent.glob("*out*"))) == 2

    export_model(classifier, out, fuse=False)
    assert list(out.parent.glob("*out*")) == [out]


@pytest.mark.parametrize("missing_bytes", [1, 300_000])
def test_a_failed_write_leaves_the_old_model(classifier, tmp_path, out, old, missing_bytes):
    whole = export_model(classifier, tmp_path / "whole", fuse=False)
    limit = (whole / "model.onnx_data").stat().st_size - missing_bytes
    preamble = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    result = export_in_a_process(preamble, classifier, out)
    assert f"RunError: Cannot write {out}" in result.stderr and "File too large" in result.stderr
    assert contents(out) == old
    assert list(out.parent.glob("*out*")) == [out]


def test_a_full_disk_is_refused_before_writing(classifier, out, old, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(RunError, match=r"No space left .* 0\.1 MB are free"):
        export_model(classifier, out, fuse=False)
    assert contents(out) == old


def test_a_session_keeps_serving_the_old_model(classifier, tmp_path, out):
    expected = open_raw(export_model(classifier, tmp_path / "copy"))(INPUTS)
    serving = open_raw(export_model(classifier, out))  # Its weights are mapped, and not yet read.
    export_model(make_checkpoint(tmp_path / "retrained", seed=1), out)
    np.testing.assert_array_equal(serving(INPUTS), expected)
    assert not np.allclose(open_raw(out)(INPUTS), expected)


def test_two_exports_do_not_write_one_folder(classifier, out):
    with replacing(out) as staged:
        (staged / "first").touch()
        with pytest.raises(AmxError, match="Another process"):
            export_model(classifier, out, fuse=False)
    assert (out / "first").exists()


def test_a_file_system_that_cannot_exchange(classifier, out, old, monkeypatch):
    libc = SimpleNamespace(renameat2=lambda *_: -1)
    unable = SimpleNamespace(CDLL=lambda *_, **__: libc, get_errno=lambda: errno.EINVAL)
    monkeypatch.setattr(folder, "ctypes", unable)

    def fail_to_bring_in_the_new(source, target):
        if source.name == "new":
            raise OSError(errno.EIO, "Input/output error")
        os.replace(source, target)  # noqa: PTH105 (stands in for a method of Path)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Input/output"):
        patch.setattr(folder.Path, "rename", fail_to_bring_in_the_new)
        export_model(classifier, out, fuse=False)
    assert contents(out) == old
    assert open_raw(export_model(classifier, out, fuse=False))(INPUTS).shape == (2, 3)


def test_a_folder_in_a_lower_layer_of_an_image(classifier, tmp_path, out, old, monkeypatch):
    """There a folder cannot be renamed, nor its files linked to, but they can be replaced."""
    expected = contents(export_model(classifier, tmp_path / "fresh", fuse=False))
    (out / "notes.txt").write_text("mine")
    (out / "merges.txt").write_text("of the old tokenizer")

    def cross_device(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    libc = SimpleNamespace(renameat2=lambda *_: -1)
    layered = SimpleNamespace(CDLL=lambda *_, **__: libc, get_errno=lambda: errno.EXDEV)
    monkeypatch.setattr(folder, "ctypes", layered)
    monkeypatch.setattr(os, "link", cross_device)
    monkeypatch.setattr(os, "rename", cross_device)

    replace = os.replace
    with monkeypatch.context() as patch, pytest.raises(RunError, match="Cannot write"):
        patch.setattr(
            os,
            "replace",
            lambda a, b: (cross_device if b == out / "model.onnx_data" else replace)(a, b),
        )
        export_model(classifier, out, fuse=False)
    with pytest.raises(AmxError, match="run `ort-amx export`"):  # Never a mix of the two.
        folder.read_manifest(out)

    export_model(classifier, out, fuse=False)
    assert (out / "notes.txt").read_text() == "mine"
    (out / "notes.txt").unlink()
    assert contents(out) == expected
