"""Transformers inside larger graphs: CLIP, SigLIP and GLiNER in their libraries, and others."""

import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from onnxruntime_ep_amx import optimize_model
from onnxruntime_ep_amx.dropin.entries import fused_graph
from onnxruntime_ep_amx.dropin.original import Original
from onnxruntime_ep_amx.messages import AmxError
from tests.dropin.graphs import PAD, ROWS, feeds_of, save_graph
from tests.dropin.models import assert_same, ours, stock
from tests.support import optimum_env
from tests.support.pages import ROOT
from tests.support.reference import relative_error

# Our kernels round operands to 16 bits, in each of two layers' six GEMMs.
TOLERANCE = 12**0.5 * 2.0**-8
TOWERS = {"gliner": 1, "gliner-by-token": 1, "clip": 2, "siglip": 2}
TOWERS |= {f"{family}/{tower}": 1 for family in ("clip", "siglip") for tower in ("text", "vision")}
RARER = {"gliner-by-token", "clip/vision", "siglip/text"}
SEP = 102  # CLIP pools this token.

pytestmark = pytest.mark.xdist_group("towers")


@pytest.fixture(scope="module")
def folder(outruns_portable, tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("towers")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        names = TOWERS if pytestconfig.getoption("all_models") else TOWERS.keys() - RARER
        optimum_env.run_python("-m", "tests.dropin.tower_programs", *names)
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))


def fused_nodes(path):
    return list(ir.load(fused_graph(Original(path), str(path))).graph)


def clip_feeds(lengths=(9, 3, 20), images=2):
    random, ends = np.random.default_rng(0), np.array(lengths)[:, None] - 1
    columns = np.arange(max(lengths))
    words = random.integers(1000, 2000, (len(lengths), len(columns)))
    return {
        "input_ids": np.where(columns < ends, words, SEP * (columns == ends)),
        "attention_mask": (columns <= ends).astype(np.int64),
        "pixel_values": random.standard_normal((images, 3, 40, 40), np.float32),
    }


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert 0 < relative_error(a, b) < TOLERANCE


@pytest.mark.parametrize("name", TOWERS)
def test_a_library_gets_its_results_from_fused_towers(name, pytestconfig):
    if name in RARER and not pytestconfig.getoption("all_models"):
        pytest.skip("needs --all-models")
    expected, actual = pickle.loads(Path("results.pickle").read_bytes())[name]
    assert_close(actual, expected)
    graph = min(Path(name).rglob("*.onnx"), key=lambda path: len(path.parts))
    nodes = fused_nodes(graph)
    stacks = [node for node in nodes if node.op_type == "Layers"]
    # Of the original attentions, only that of SigLIP's pooling is left.
    assert sum(node.op_type == "Softmax" for node in nodes) == (name in ("siglip", "siglip/vision"))
    assert [len(node.attributes["windows"].value) for node in stacks] == [2] * TOWERS[name]
    assert not Path("warnings.txt").read_text()


@pytest.mark.parametrize("sizes", [((9, 3, 20), 2), ((77,), 5), ((2, 2), 1)])
def test_two_towers_have_batches_of_their_own_and_take_a_binding(sizes, notices):
    session, reference = ours("clip/model.onnx"), stock("clip/model.onnx")
    feeds = clip_feeds(*sizes)
    assert_close(results := session.run(None, feeds), reference.run(None, feeds))
    assert list(map(str, session.get_outputs())) == list(map(str, reference.get_outputs()))
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("logits_per_image")
    session.run_with_iobinding(binding)
    assert_same(binding.copy_outputs_to_cpu(), results[:1])
    assert not notices()


def test_the_original_runs_what_a_tower_refuses(notices):
    early = {name: x[:, ::-1] for name, x in clip_feeds().items()}
    larger = clip_feeds() | {"pixel_values": np.ones((1, 3, 44, 44), np.float32)}
    session, reference = ours("clip/model.onnx"), stock("clip/model.onnx")
    for feeds in (early, larger):
        assert_same(session.run(None, feeds), reference.run(None, feeds))
    assert "refused a run" in notices()[0]


def test_only_padding_that_is_all_alike_is_computed_once():
    def pad_ids(path):
        packs = (node for node in fused_nodes(path) if node.op_type == "PackTokens")
        return {node.attributes.get_int("pad_id") for node in packs}

    assert (pad_ids("gliner/model.onnx"), pad_ids("clip/model.onnx")) == ({0}, {None})


def test_a_rest_that_reads_padding_gets_every_place(tmp_path, notices):
    path = save_graph(tmp_path, "bert", lambda x, _: x.mean(dim=1), num_hidden_layers=1)
    feeds = feeds_of(ROWS[:-1])
    assert_close(ours(path).run(None, feeds), stock(path).run(None, feeds))
    assert not notices()


def test_a_tower_that_cannot_be_fused_is_named(tmp_path, notices):
    model = onnx.load("clip/model.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 20
    onnx.save(model, path := tmp_path / "model.onnx")
    actual, expected = (each(path).run(None, clip_feeds()) for each in (ours, stock))
    assert relative_error(actual[2], expected[2]) < 1e-6 < relative_error(actual[3], expected[3])
    (notice,) = notices()
    assert "that reads `input_ids` is not fused" in notice and "dynamic batch and length" in notice


def test_a_quantized_file_is_computed_with_its_own_weights(tmp_path, notices):
    path, model, feeds = tmp_path / "model.onnx", ir.load("clip/model.onnx"), clip_feeds()
    quantize_dynamic("clip/model.onnx", path, op_types_to_quantize=["MatMul", "Gather"])
    stored = {name: x.const_value.numpy() for name, x in ir.load(path).graph.initializers.items()}
    for name, value in model.graph.initializers.items():
        if f"{name}_quantized" in stored:
            codes = stored[f"{name}_quantized"].astype(np.float32) - stored[f"{name}_zero_point"]
            value.const_value = ir.tensor(codes * stored[f"{name}_scale"], name=name)
    ir.save(model, decoded := tmp_path / "decoded.onnx")
    sessions = ours(path), stock(path), stock(decoded)
    results = [each.run(["text_embeds", "image_embeds"], feeds) for each in sessions]
    for actual, theirs, exact in zip(*results, strict=True):
        assert relative_error(actual, exact) < relative_error(theirs, exact)
    assert Counter(node.op_type for node in fused_nodes(path))["Layers"] == 2
    assert not notices()


def test_a_16_bit_file(tmp_path, notices):
    onnx.save(convert_float_to_float16(onnx.load("clip/model.onnx")), path := tmp_path / "a.onnx")
    expected = stock("clip/model.onnx").run(None, feeds := clip_feeds())
    feeds["pixel_values"] = feeds["pixel_values"].astype(np.float16)
    assert_close(ours(path).run(None, feeds), [x.astype(np.float16) for x in expected])
    assert Counter(node.op_type for node in fused_nodes(path))["Layers"] == 2
    assert not notices()


def test_a_mask_that_the_graph_makes_of_its_ids_is_kept(tmp_path):
    model = ir.load(path := save_graph(tmp_path, "bert", num_hidden_layers=1))
    graph, tape = model.graph, ir.tape.Tape()
    ids, mask = graph.inputs
    is_token = tape.op("Greater", [ids, tape.op("Constant", [], {"value_int": PAD})])
    mask.replace_all_uses_with(tape.op("Cast", [is_token], {"to": ir.DataType.INT64}))
    graph.inputs.remove(mask)
    graph.insert_before(graph[0], tape.nodes)
    ir.save(model, path := tmp_path / "without.onnx")
    feeds = {"input_ids": feeds_of(ROWS[:2])["input_ids"]}
    (actual,), (expected,) = (each(path).run(None, feeds) for each in (ours, stock))
    assert relative_error(actual, expected) < TOLERANCE


def test_optimize_still_needs_a_mask(tmp_path):
    with pytest.raises(AmxError, match="it takes no mask"):
        optimize_model("siglip/text", tmp_path / "out")
