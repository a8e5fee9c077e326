"""What `optimize_model` reads and writes, and what it leaves alone when it stops."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from sentence_transformers.base.modules import Dense

from onnxruntime_ep_amx import Classifier, Embedder
from onnxruntime_ep_amx.export import export_model, writing
from onnxruntime_ep_amx.graph_passes import pipeline
from onnxruntime_ep_amx.messages import AmxError, RunError
from onnxruntime_ep_amx.stored.folder import MANIFEST_KEY, read_config, read_manifest
from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.support.checkpoints import edit_config, make_checkpoint
from tests.support.declaring import HIDDEN, TEXTS, make_bert, make_decoder, save_embedder
from tests.support.reference import relative_error

LABELS = {"labels": {"good": " good", "bad": " bad"}, "template": "Review {text} Sentiment"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("checkpoint"), head="causal")


@pytest.fixture
def source(checkpoint, tmp_path):
    return export_model(checkpoint, tmp_path / "source", fuse=False, **LABELS)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
def test_our_unfused_export_becomes_our_fused_one(checkpoint, source, weights, tmp_path, capsys):
    optimized = optimize_model(source, tmp_path / "optimized", weights=weights)
    assert "Checked against the original: `logits`" in capsys.readouterr().err
    exported = export_model(checkpoint, tmp_path / "exported", weights=weights, **LABELS)
    assert read_manifest(optimized) == read_manifest(exported)
    assert contents(optimized) == contents(exported)


def test_the_hub_layout_of_links(source, tmp_path):
    snapshot = tmp_path / "snapshot"
    (snapshot / "onnx").mkdir(parents=True)
    for path in source.iterdir():
        (snapshot / ("onnx" if ".onnx" in path.name else "") / path.name).symlink_to(path)
    for given in (snapshot, snapshot / "onnx", snapshot / "onnx" / "model.onnx"):
        (prediction,) = Classifier(optimize_model(given, tmp_path / "out")).predict(["good"])
        assert prediction.scores.keys() == {"good", "bad"}


def test_a_graph_with_nothing_beside_it(tmp_path, capsys):
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    source = export_model(checkpoint, tmp_path / "source", fuse=False)
    for path in source.glob("*.json"):
        path.unlink()
    (source / "model.onnx").rename(source / "Other.ONNX")
    out = optimize_model(source, tmp_path / "out")
    assert "takes only token ids" in capsys.readouterr().err
    assert list(read_config(out)["id2label"].values()) == ["LABEL_0", "LABEL_1", "LABEL_2"]


def test_a_wrong_rewrite_is_caught_and_the_last_model_stays(source, tmp_path, monkeypatch):
    out = optimize_model(source, tmp_path / "out")
    before = contents(out)

    def halve_a_scale(model):
        node = next(node for node in model.graph if node.op_type == "Attention")
        scale = node.attributes["scale"]
        node.attributes.add(type(scale)("scale", scale.type, scale.value / 2))

    monkeypatch.setattr(pipeline, "pool_last_layer", halve_a_scale)
    with pytest.raises(AmxError, match=r"`logits` is .*% away from the original's"):
        optimize_model(source, out)
    assert contents(out) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_stopped_run_leaves_the_last_model_serving(source, tmp_path, monkeypatch, stop):
    out = optimize_model(source, tmp_path / "out")
    before, classifier = contents(out), Classifier(out)
    predictions = classifier.predict(["good"])

    def fail(*_, **__):
        raise stop

    monkeypatch.setattr(writing, "write_config", fail)
    with pytest.raises((KeyboardInterrupt, RunError)):
        optimize_model(source, out, weights="int8")
    assert contents(out) == before
    assert classifier.predict(["good"]) == predictions


def test_neither_the_source_nor_a_strange_folder_is_overwritten(source, tmp_path):
    before = contents(source)
    with pytest.raises(AmxError, match="holds the source"):
        optimize_model(source / "model.onnx", source)
    assert contents(source) == before

    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("keep")
    with pytest.raises(AmxError, match="neither empty nor an exported model"):
        optimize_model(source, tmp_path / "notes")


def no_decoder(source):
    text = '<ir_version: 10, opset_import: ["": 20]> g (float[N] x) => (float[N] y) {y = Relu(x)}'
    onnx.save(onnx.parser.parse_model(text), source / "model.onnx")


def no_attention(source):
    text = """<ir_version: 10, opset_import: ["": 20]>
    g (int64[B, L] ids, int64[B, L] mask) => (float[B, L, 2] y)
    <float[3, 2] table = {1, 2, 3, 4, 5, 6}> {y = Gather(table, ids)}"""
    onnx.save(onnx.parser.parse_model(text), source / "model.onnx")


def already_fused(source):
    fused = optimize_model(source, source.with_name("fused"))
    shutil.copytree(fused, source, dirs_exist_ok=True)


def two_graphs(source):
    shutil.copy(source / "model.onnx", source / "a.onnx")
    (source / "model.onnx").rename(source / "b.onnx")


def weights_outside(source):
    model = onnx.load(source / "model.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        for entry in tensor.external_data:
            entry.value = "../source/model.onnx_data" if entry.key == "location" else entry.value
    (source / "model.onnx").write_bytes(model.SerializeToString())


def node_missing(source):
    model = onnx.load(source / "model.onnx", load_external_data=False)
    del model.graph.node[20]
    (source / "model.onnx").write_bytes(model.SerializeToString())


def weight_cut_short(source):
    model = onnx.load(source / "model.onnx")
    tensor = next(tensor for tensor in model.graph.initializer if "up_proj" in tensor.name)
    tensor.raw_data = tensor.raw_data[:-4]
    onnx.save(model, source / "model.onnx")


def not_finite(name):
    def spoil(source):
        model = onnx.load(source / "model.onnx")
        tensor = next(tensor for tensor in model.graph.initializer if name in tensor.name)
        tensor.raw_data = np.float32("nan").tobytes() + tensor.raw_data[4:]
        onnx.save(model, source / "model.onnx")

    return spoil


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (no_decoder, "0 embedding tables"),
        (no_attention, "nothing to fuse"),
        (already_fused, "fused already"),
        (two_graphs, "a.onnx, b.onnx: name one"),
        (weights_outside, "outside its folder"),
        (node_missing, "not valid ONNX"),
        (weight_cut_short, "up_proj.weight` is damaged"),
        (not_finite("down_proj"), "finite"),
        (not_finite("embed_tokens"), "finite"),
        (not_finite("layernorm"), "finite"),
        (shutil.rmtree, "There is no folder"),
        (lambda source: (source / "model.onnx").unlink(), "holds no .onnx file"),
        (lambda source: (source / "model.onnx").write_text("version 1"), "not an ONNX model"),
        (lambda source: (source / "model.onnx_data").write_bytes(b"0"), "cut short"),
        (lambda source: edit_config(source, max_position_embeddings="many"), "max_position"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(source, tmp_path, spoil, reason):
    # Another exporter's graph has no checksums, which would tell first.
    edit_config(source, **{MANIFEST_KEY: read_config(source)[MANIFEST_KEY] | {"checksums": {}}})
    spoil(source)
    with pytest.raises(AmxError, match=reason):
        optimize_model(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def only_states(plan, transformer, states):
    transformer.builder.add_output(states, "last_hidden_state")


def test_damaged_weights_get_no_new_checksums(source, tmp_path):
    with (source / "model.onnx_data").open("r+b") as weights:
        weights.write(bytes(4096))
    with pytest.raises(AmxError, match="does not match its checksum"):
        optimize_model(source, tmp_path / "out")


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("make", [make_bert, make_decoder])
def test_a_feature_extractor_gets_the_readout_that_its_folder_declares(
    tmp_path, make, include_prompt, monkeypatch
):
    saved, prompts = tmp_path / "saved", {"prompts": {"q": "Query: "}, "default_prompt_name": "q"}
    base, steps = make(tmp_path / "base"), [Dense(HIDDEN, 19)]
    theirs = save_embedder(saved, base, "mean", steps, include_prompt=include_prompt, **prompts)

    with monkeypatch.context() as patch:
        patch.setattr("onnxruntime_ep_amx.export.tasks.embed.Export.add_head", only_states)
        graph = export_model(base, tmp_path / "graph", task="embed", fuse=False)
    shutil.copytree(graph, saved / "onnx", ignore=shutil.ignore_patterns("*.json"))

    out = optimize_model(saved, tmp_path / "out")
    vectors, expected = Embedder(out).encode(TEXTS, normalize=False), theirs.encode(TEXTS)
    in_bf16 = theirs.to(torch.bfloat16).encode(TEXTS)
    assert relative_error(vectors, expected) < relative_error(in_bf16, expected)
    outputs = onnx.load(out / "model.onnx", load_external_data=False).graph.output
    assert [output.name for output in outputs] == ["last_hidden_state"]


@pytest.mark.parametrize(("make", "pooling"), [(make_bert, "mean"), (make_decoder, "lasttoken")])
def test_without_a_config_the_graph_tells_how_to_pool(tmp_path, make, pooling, monkeypatch):
    checkpoint = make(tmp_path / "checkpoint")
    expected = Embedder(checkpoint).encode(TEXTS)
    with monkeypatch.context() as patch:
        patch.setattr("onnxruntime_ep_amx.export.tasks.embed.Export.add_head", only_states)
        graph = export_model(checkpoint, tmp_path / "graph", task="embed", fuse=False)
    (graph / "config.json").write_text(f'{{"hidden_size": {HIDDEN}}}')
    out = optimize_model(graph, tmp_path / "out")
    assert read_manifest(out).pooling == [pooling]
    assert relative_error(Embedder(out).encode(TEXTS), expected) < 1e-3


def test_a_model_of_64_positions(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", max_position_embeddings=64)
    source = export_model(checkpoint, tmp_path / "source", fuse=False)
    shutil.copy(checkpoint / "config.json", source)
    classifier = Classifier(optimize_model(source, tmp_path / "out"))
    assert classifier.max_tokens == 64 and classifier.predict(["good " * 99])[0].truncated
