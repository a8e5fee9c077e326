"""PyTorch's own files of weights are read as torch.load reads them, and nothing in them runs."""

import contextlib
import json
import pickle
import random
import shutil
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.export import sources
from onnxruntime_ep_amx.export.tensors import open_tensors
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.stored.folder import read_manifest
from tests.support.checkpoints import make_checkpoint, pickle_weights

FORMATS = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old"])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "pytorch_model.bin"


def save(state, file, as_zip, **options):
    torch.save(state, file, _use_new_zipfile_serialization=as_zip, **options)


def tensors_in(file):
    return open_tensors(sources.locate(file.parent), "model")


def read_all(file):
    return {name: tensor.read() for name, tensor in tensors_in(file).items()}


def awkward_state():
    torch.manual_seed(0)
    state, flat = torch.nn.Linear(3, 2).state_dict(), torch.randn(60)
    state["half"], state["bf16"] = torch.randn(2, 5).half(), torch.randn(3, 1, 2).bfloat16()
    state["tied"], state["parameter"] = state["weight"], torch.nn.Parameter(torch.randn(4))
    state["part"], state["transposed"] = flat[7:19].view(3, 4), flat.view(6, 10).T
    state["strided"], state["scalar"], state["empty"] = flat.view(6, 10)[1:, ::3], flat[5], flat[:0]
    return state


@FORMATS
@pytest.mark.parametrize("protocol", [2, 4])
def test_every_kind_of_tensor(file, as_zip, protocol):
    state = awkward_state()
    save(state, file, as_zip, pickle_protocol=protocol)
    found = read_all(file)
    assert found.keys() == state.keys()
    for name, tensor in state.items():
        assert_array_equal(found[name], tensor.detach().float().numpy(), strict=True)


def test_a_dict_as_python_2_pickled_it(file):
    class Listed:
        def __reduce__(self):
            return OrderedDict, ([["weight", torch.arange(3.0)]],)

    save(Listed(), file, as_zip=False)
    assert read_all(file)["weight"].tolist() == [0, 1, 2]


@FORMATS
@pytest.mark.parametrize("sharded", [False, True], ids=["whole", "shards"])
def test_the_export_is_that_of_safetensors(tmp_path, out, as_zip, sharded):
    checkpoint = make_checkpoint(tmp_path / "saved", "bert", sharded=sharded)
    expected = read_manifest(amx.export_model(checkpoint, tmp_path / "safe", fuse=False))
    pickle_weights(checkpoint, as_zip)
    found = read_manifest(amx.export_model(checkpoint, out, fuse=False))
    assert found.checksums == expected.checksums


def test_a_folder_with_a_graph_too_is_a_checkpoint_and_its_changes_count(classifier):
    pickle_weights(classifier)
    (classifier / "model.onnx").touch()
    (before,) = amx.Classifier(classifier).predict(["good"])
    state = torch.load(classifier / "pytorch_model.bin")
    state["score.weight"] *= -1
    torch.save(state, classifier / "pytorch_model.bin")
    (after,) = amx.Classifier(classifier).predict(["good"])
    assert after.logits == pytest.approx({name: -x for name, x in before.logits.items()})


def test_the_hub_gives_them_where_it_has_no_safetensors(classifier, tmp_path, out, monkeypatch):
    pickle_weights(classifier)
    (classifier / "training_args.bin").touch()
    (snapshot := tmp_path / "abc123").mkdir()

    def download(name, revision, allow_patterns):
        for file in (file for pattern in allow_patterns for file in classifier.glob(pattern)):
            shutil.copy(file, snapshot)
        return str(snapshot)

    monkeypatch.setattr(sources.huggingface_hub, "snapshot_download", download)
    amx.export_model("team/model", out, fuse=False)
    assert [file.name for file in snapshot.glob("*.bin")] == ["pytorch_model.bin"]


@FORMATS
def test_only_the_tensor_that_is_read_takes_memory(file, as_zip):
    rows = torch.ones(16, 2**16)  # One storage, as FSDP flattens a model.
    save({str(index): row for index, row in enumerate(rows)}, file, as_zip)
    tensors = tensors_in(file)
    tracemalloc.start()
    try:
        assert tensors["9"].read().sum() == 2**16
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * rows[0].nbytes


@FORMATS
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_file_that_names_anything_else_is_refused_and_not_run(file, tmp_path, as_zip, protocol):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    save({"weight": torch.ones(2), "other": Touches()}, file, as_zip, pickle_protocol=protocol)
    with pytest.raises(AmxError, match=r"pytorch_model.bin is refused: it names '_?io\.open'"):
        tensors_in(file)
    assert not (tmp_path / "ran").exists()


@FORMATS
@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        ({"model": {"weight": torch.ones(2)}, "epoch": 3}, "'model' is no tensor"),
        ([torch.ones(2)], "no tensors by name"),
        ({"weight": torch.ones(2, dtype=torch.int8)}, "weight in .* is I8"),
        ({"weight": torch.tensor([torch.nan])}, "weight in .* not finite"),
        ({"weight": torch.ones(2)._neg_view()}, "no plain tensor"),
        ({"weight": torch.ones(1).expand(2**40)}, "more elements than are stored"),
    ],
    ids=range(7),
)
def test_what_is_no_state_dict_of_floats(file, as_zip, state, cause):
    save(state, file, as_zip)
    with pytest.raises(AmxError, match=cause):
        read_all(file)


@pytest.mark.parametrize(
    "content",
    [
        b"version https://git-lfs.github.com/spec/v1\n",
        pickle.dumps({"weight": [1.0]}),
        safetensors.torch.save({"weight": torch.ones(2)}),
        json.dumps({"error": "not found"}).encode(),
    ],
    ids=["pointer", "plain pickle", "safetensors", "json"],
)
def test_another_kind_of_file(file, content):
    file.write_bytes(content)
    with pytest.raises(AmxError, match="not PyTorch's"):
        tensors_in(file)


@FORMATS
def test_a_file_that_is_cut_anywhere(file, as_zip):
    save(awkward_state(), file, as_zip)
    content = file.read_bytes()
    for length in [*range(0, len(content), 23), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(AmxError, match="cut short"):
            tensors_in(file)


def mutated(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at, other = draw.randrange(len(content)), draw.randrange(len(content))
        new = draw.choice([draw.randbytes(1), b"\xff" * 4, b"", content[other : other + 9]])
        content[at : at + draw.choice([len(new), len(new), 1])] = new
    return bytes(content)


@pytest.mark.parametrize("part", ["old", "zip", "zip's pickle"])
def test_no_damage_gives_a_traceback(file, part):
    save(awkward_state(), file, as_zip=part != "old")
    content, draw, refused = file.read_bytes(), random.Random(0), 0
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(rounds := 300):
        if part == "zip's pickle":  # Written anew, or its checksum would hide the damage.
            with zipfile.ZipFile(file, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, mutated(data, draw) if name.endswith("pkl") else data)
        else:
            file.write_bytes(mutated(content, draw))
        try:
            for tensor in tensors_in(file).values():
                assert tensor.read().shape == tensor.shape
        except AmxError:
            refused += 1
    assert 0 < refused < rounds
