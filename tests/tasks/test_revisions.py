"""A hub name keeps its revision, and has one entry for each task."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.on_demand import exported_folder
from onnxruntime_ep_amx.stored import cache
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config, read_manifest
from tests.cli.conftest import cli  # noqa: F401
from tests.export.test_lora import train
from tests.serving.servers import listening
from tests.support.checkpoints import (
    declare_mean_pooling,
    edit_config,
    make_checkpoint,
    make_tagger,
)
from tests.tasks.hub import serving

NAME = "someone/model"
FORMAT_2 = Path(__file__).parents[1] / "models/format_2/embedder"
# Where 0.2.0 put that name's entries, by the task that it was asked for.
RELEASED_FOLDERS = {None: "model-7221c53f90a9f6808a2a", "embed": "model-50baca2386e34849dd09"}


@pytest.fixture(scope="module")
def embedders(tmp_path_factory):
    place = tmp_path_factory.mktemp("embedders")
    folders = [make_checkpoint(place / str(seed), "bert", "none", seed=seed) for seed in range(3)]
    for folder in folders:
        declare_mean_pooling(folder)
    return folders


@pytest.fixture(scope="module")
def vectors(embedders):
    return [vector(amx.export_model(each, each.with_suffix(".out"))) for each in embedders]


@pytest.fixture
def hub(monkeypatch, tmp_path, empty_cache):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def upgrade(monkeypatch):
    return lambda release="99.0.0": monkeypatch.setattr(cache, "_release", lambda: release)


@pytest.fixture
def go_offline(monkeypatch):
    """As an image that holds our cache, and not the hub's."""

    def go():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        shutil.rmtree(constants.HF_HUB_CACHE)

    return go


def vector(model=NAME, **options):
    return amx.Embedder(model, **options).encode("good")[0].tolist()


def commits():
    return sorted(entry.facts["commit"] for entry in cache.entries())


def plant_released_entry(task, commit, name=NAME):
    folder = shutil.copytree(FORMAT_2, cache.cache_folder() / RELEASED_FOLDERS[task])
    manifest = read_config(folder)[MANIFEST_KEY] | {"source": name, "revision": commit}
    edit_config(folder, **{MANIFEST_KEY: manifest})
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    record = {"name": name, "facts": {"task": "embed", "sources": {name: {}}}, "sizes": sizes}
    (folder / "cached.json").write_text(json.dumps(record))


def test_the_first_revision_outlives_upgrades_and_damage(hub, embedders, vectors, upgrade):
    first = hub.push(NAME, embedders[0])
    assert amx.Embedder(NAME).revision == first
    hub.push(NAME, embedders[1])
    hub.requests.clear()
    assert vector() == vectors[0]
    assert hub.requests == []

    upgrade()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert vector() == vectors[0]
    (entry,) = cache.entries()
    assert entry.release == "99.0.0"

    (revisions,) = cache.cache_folder().glob("*.json")
    revisions.write_bytes(bytes(40))
    assert vector() == vectors[0]
    shutil.rmtree(entry.folder)
    assert vector() == vectors[0]


def lower_graph_version(entry):
    """As the same release left it before the passes changed. It had another place then."""
    folder = entry.folder.rename(entry.folder.with_name(f"{entry.folder.name}0"))
    edit_config(folder, "cached.json", graph_version=_native.GRAPH_VERSION - 1)
    return folder


def test_an_older_graph_is_made_again_at_its_commit(hub, embedders, vectors):
    first = hub.push(NAME, embedders[0])
    exported_folder(NAME)
    older = lower_graph_version(*cache.entries())
    hub.push(NAME, embedders[1])
    assert vector() == vectors[0]
    (entry,) = cache.entries()
    assert (entry.graph_version, entry.facts["commit"]) == (_native.GRAPH_VERSION, first)
    assert not older.exists()


def test_an_older_graph_serves_while_its_checkpoint_is_gone(
    hub, embedders, vectors, go_offline, caplog
):
    hub.push(NAME, embedders[0])
    exported_folder(NAME)
    older = lower_graph_version(*cache.entries())
    go_offline()
    assert vector() == vectors[0]
    assert exported_folder(NAME) == older
    assert "runs on the graph that it had" in caplog.text


def test_an_older_release_leaves_a_newer_ones_entry(hub, embedders, upgrade):
    hub.push(NAME, embedders[0])
    for release in ("0.10.0", "0.9.1"):
        upgrade(release)
        exported_folder(NAME)
    assert len(cache.entries()) == 2


def test_entries_of_0_2_0_are_made_again_at_their_own_commits(hub, embedders, vectors):
    served, embedded, _ = (hub.push(NAME, each) for each in embedders)
    plant_released_entry(None, served)
    plant_released_entry("embed", embedded)
    assert vector() == vectors[1]
    assert commits() == [embedded]
    assert vector(exported_folder(NAME)) == vectors[0]


def test_another_revision_is_given_to_whoever_asks_for_it(hub, embedders, vectors, go_offline):
    first = hub.push(NAME, embedders[0])
    assert vector() == vector(revision="main") == vector(revision=first) == vectors[0]
    assert commits() == [first]
    for index in (1, 2):
        newest = hub.push(NAME, embedders[index])
        assert vector(revision="main") == vectors[index]
        assert commits() == sorted([first, newest])
    with pytest.raises(ValueError, match="the hub does not give it"):
        vector(revision="no-such-branch")

    go_offline()
    assert vector() == vectors[0]
    assert vector(revision="main") == vector(revision=newest) == vectors[2]


def test_a_pickle_keeps_its_commit_on_another_machine(hub, embedders, vectors, tmp_path):
    hub.push(NAME, embedders[0])
    pickles = [pickle.dumps(amx.Embedder(NAME, revision=each)) for each in (None, "main")]
    hub.push(NAME, embedders[1])
    shutil.rmtree(tmp_path / "cache")
    for pickled in pickles:
        assert pickle.loads(pickled).encode("good")[0].tolist() == vectors[0]


def test_only_clearing_a_model_by_name_moves_it(hub, embedders, vectors, cli):  # noqa: F811
    first = hub.push(NAME, embedders[0])
    plant_released_entry("embed", first)
    hub.push(NAME, embedders[1])
    assert first[:7] in cli("cache").out
    assert "keep their revisions" in cli("cache", "--clear").err
    assert vector() == vectors[0]
    cli("cache", "--clear")
    cli("cache", NAME, "--clear")
    assert vector() == vectors[1]


def test_a_first_revision_that_is_gone_is_not_replaced(hub, embedders):
    hub.push(NAME, embedders[0])
    plant_released_entry("embed", "0" * 40)
    with pytest.raises(ValueError, match=f"ort-amx cache {NAME} --clear"):
        vector()
    assert len(cache.entries()) == 1


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("by_0_2_0", [False, True])
def test_an_adapters_base_keeps_its_revision(hub, embedders, tmp_path, by_0_2_0):
    adapter = tmp_path / "model"
    train(embedders[0], adapter, "none", target_modules=["query"])
    edit_config(adapter, "adapter_config.json", base_model_name_or_path=NAME)
    first = hub.push(NAME, embedders[0])
    if by_0_2_0:
        snapshot_download(NAME)
        plant_released_entry("embed", None, str(adapter))
    else:
        vector(adapter)
    hub.push(NAME, embedders[1])
    edit_config(adapter, "adapter_config.json", lora_alpha=7)
    assert read_manifest(exported_folder(adapter, "embed")).base_revision == first


@pytest.mark.parametrize(
    "command", ["classify", "rerank", "embed", "tag", "generate", "verify", "inspect", "tune"]
)
def test_every_command_asks_the_hub_for_its_revision(hub, command, cli):  # noqa: F811
    rest = {"verify": ["--input", "in.csv"], "inspect": [], "tune": []}.get(command, ["good"])
    rest += ["a document"] * (command == "rerank")
    assert "does not give it" in cli(command, NAME, *rest, "--revision", "v7", status=1).err
    assert f"/api/models/{NAME}/revision/v7" in hub.requests


def test_a_folder_has_no_revision(embedders, exported):
    for folder in (embedders[0], exported("embedder").folder):
        with pytest.raises(ValueError, match="is a folder"):
            amx.Embedder(folder, revision="main")


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (amx.Classifier, lambda folder: make_checkpoint(folder, "bert")),
        (amx.Reranker, lambda folder: make_checkpoint(folder, "bert", num_labels=1)),
        (
            amx.Embedder,
            lambda folder: declare_mean_pooling(make_checkpoint(folder, "bert", "none")),
        ),
        (amx.TokenClassifier, lambda folder: make_tagger(folder, ["O", "B-X", "I-X"])),
        (amx.Generator, lambda folder: make_checkpoint(folder, head="causal")),
    ],
)
@pytest.mark.parametrize("class_first", [True, False])
def test_a_class_and_the_server_share_one_entry(hub, tmp_path, go_offline, kind, make, class_first):
    make(tmp_path / "checkpoint")
    hub.push(NAME, tmp_path / "checkpoint")
    uses = [lambda: kind(NAME), lambda: amx.create_app([NAME])]
    first, second = uses if class_first else reversed(uses)
    first()
    second()
    assert len(cache.entries()) == 1
    go_offline()
    second()


def test_a_task_that_the_checkpoint_does_not_declare_serves_offline(hub, tmp_path, go_offline):
    hub.push(NAME, make_checkpoint(tmp_path / "checkpoint", "bert"))
    expected = vector()
    go_offline()
    with listening(amx.create_app([NAME])) as client:
        assert np.allclose(client.post("/embed", inputs=["good"]), [expected], atol=1e-6)
    with pytest.raises(ValueError, match="the hub does not give it"):
        amx.Classifier(NAME)
