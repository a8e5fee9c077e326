"""Reading an exported folder back: its manifest, its weights, and links to them."""

import os
import shutil

import numpy as np
import onnx
import pytest

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.export import export_model
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config, read_manifest
from onnxruntime_ep_amx.stored.onnx_files import load_model
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint
from tests.support.graphs import stacked_layers
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    reference_logits,
    relative_error,
)
from tests.support.sessions import open_raw


@pytest.fixture
def exported(classifier, out):
    return export_model(classifier, out, fuse=False)


def edit_manifest(folder, **changes):
    edit_config(folder, **{MANIFEST_KEY: read_config(folder)[MANIFEST_KEY] | changes})


def as_hub_cache(folder):
    """A folder of links to blobs, as the hub's cache has."""
    blobs, snapshot = folder / "blobs", folder / "snapshots/main"
    files = list(folder.iterdir())
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for index, file in enumerate(files):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(blobs / str(index)).name}")
    return snapshot


def test_a_newer_format_is_refused(exported):
    edit_manifest(exported, format_version=5)
    with pytest.raises(AmxError, match=r"format version 5.* version 4: upgrade"):
        read_manifest(exported)


def test_an_added_field_is_ignored_and_a_damaged_one_refused(exported):
    before = read_manifest(exported)
    edit_manifest(exported, added_later=True)
    assert read_manifest(exported) == before
    edit_manifest(exported, max_tokens="many")
    with pytest.raises(AmxError, match="max_tokens"):
        read_manifest(exported)


def test_a_checkpoint_is_not_an_export(classifier):
    with pytest.raises(AmxError, match="not an exported model"):
        read_manifest(classifier)


def test_weights_are_page_aligned(classifier, out):
    graph = onnx.load(export_model(classifier, out) / "model.onnx", load_external_data=False).graph
    entries = [entry for tensor in graph.initializer for entry in tensor.external_data]
    offsets = [int(entry.value) for entry in entries if entry.key == "offset"]
    assert len(offsets) > 8 and all(offset % 4096 == 0 for offset in offsets)


@pytest.mark.parametrize("fuse", [False, True])
def test_folders_of_links_export_and_load(tmp_path, out, fuse):
    checkpoint = make_checkpoint(tmp_path / "sharded", sharded=True)
    inputs = padded(random_rows([3, 8]))
    expected = open_raw(export_model(checkpoint, tmp_path / "plain", fuse=fuse))(inputs)
    export_model(as_hub_cache(checkpoint), out, fuse=fuse)
    assert not any(file.is_symlink() for file in out.iterdir())

    linked = as_hub_cache(out)
    np.testing.assert_array_equal(open_raw(linked)(inputs), expected)
    plain = load_model(tmp_path / "plain/model.onnx").graph.initializers
    for name, value in load_model(linked / "model.onnx").graph.initializers.items():
        assert value.const_value.tobytes() == plain[name].const_value.tobytes()


@pytest.mark.parametrize("location", ["../elsewhere", "{tmp_path}/elsewhere", "link"])
def test_weights_outside_the_folder_are_refused(exported, tmp_path, location):
    (exported / "link").symlink_to((exported / "model.onnx_data").rename(tmp_path / "elsewhere"))
    model = onnx.load(exported / "model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(tmp_path=tmp_path)
    (exported / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(AmxError, match="outside its folder"):
        load_model(exported / "model.onnx")


def test_damaged_files_are_refused(exported):
    model, weights = exported / "model.onnx", exported / "model.onnx_data"
    for damage, cause in [
        (lambda: os.truncate(weights, weights.stat().st_size - 1), "cut short"),
        (weights.unlink, "are missing"),
        (lambda: os.truncate(model, 1000), "not an ONNX model"),
        (lambda: os.truncate(model, 0), "not an ONNX model"),
        (model.unlink, "No such file"),
    ]:
        damage()
        with pytest.raises(AmxError, match=cause):
            load_model(model)


def test_a_model_past_2_gib(tmp_path, out):
    """Ten MLPs are widened with zeros, which changes no logit. The head lies past the mark."""
    checkpoint = make_checkpoint(tmp_path / "wide", num_hidden_layers=10)
    rows, width = random_rows([3]), 2**18
    expected = reference_logits(load_reference(checkpoint), rows)

    def widen(tensors):
        for name in (name for name in tensors if ".mlp." in name):
            shape = [width if size == 108 else size for size in tensors[name].shape]
            narrow, tensors[name] = tensors[name], tensors[name].new_zeros(shape)
            tensors[name][: narrow.shape[0], : narrow.shape[1]] = narrow

    edit_tensors(checkpoint, widen)
    edit_config(checkpoint, intermediate_size=width)
    try:
        export_model(checkpoint, out, fuse=False)
        assert (out / "model.onnx_data").stat().st_size > 2**31
        assert relative_error(open_raw(out)(padded(rows)), expected) < FP32_TOLERANCE
    finally:
        shutil.rmtree(tmp_path)  # pytest would keep its 3 GB.


def test_int8_keeps_the_first_tenth_and_the_last_layer_in_bf16(tmp_path, capsys):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=10)
    folder = export_model(checkpoint, tmp_path / "out", weights="int8")
    formats = [
        _native.describe_weights(layer["output"].const_value.numpy())[2]
        for layer in stacked_layers(load_model(folder / "model.onnx").graph)
    ]
    assert formats == ["bf16", *["int8"] * 8, "bf16"]
    assert "layers 0, 9 as bf16" in capsys.readouterr().err
