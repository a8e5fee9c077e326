"""Quantized and 16-bit graphs, against stock ONNX Runtime on them and on their float original."""

import itertools

import numpy as np
import onnx
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from onnxruntime.quantization import QuantFormat, QuantType

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from tests.cli.conftest import cli  # noqa: F401
from tests.dropin.graphs import save_graph
from tests.dropin.models import TOLERANCE, assert_same, ours, stock
from tests.support import quantizing
from tests.support.checkpoints import make_model
from tests.support.quantizing import blocks, dynamic, padded_batch, static

pytestmark = pytest.mark.usefixtures("outruns_portable")

# Each with an operator that shows that the tool wrote what is meant.
ROUNDING_ACTIVATIONS = {
    "dynamic": (dynamic(per_channel=True), "MatMulInteger"),
    "dynamic, unsigned, attention too": (
        dynamic(weight_type=QuantType.QUInt8, extra_options={"MatMulConstBOnly": False}),
        "MatMulInteger",
    ),
    "optimized, then dynamic": (quantizing.optimized_then_quantized, "QAttention"),
    "dynamic, then optimized": (quantizing.quantized_then_optimized, "MatMulIntegerToFloat"),
    "QDQ of every node": (static(), "QuantizeLinear"),
    "QDQ with float weights": (
        static("MatMul", "Gather", per_channel=True, extra_options={"AddQDQPairToWeight": True}),
        "QuantizeLinear",
    ),
}
WEIGHTS_ONLY = {
    "4 bits": (blocks(block_size=32, is_symmetric=True), "MatMulNBits"),
    "4 bits with zero points, embeddings too": (
        blocks(block_size=16, op_types_to_quantize=("MatMul", "Gather")),
        "GatherBlockQuantized",
    ),
    "8 bits": (blocks(block_size=128, bits=8), "MatMulNBits"),
    "4 bits as QDQ": (blocks(block_size=32, quant_format=QuantFormat.QDQ), "DequantizeLinear"),
    "NF4": (quantizing.bnb4("NF4"), "MatMulBnb4"),
    "FP4": (quantizing.bnb4("FP4"), "MatMulBnb4"),
    "fp16": (quantizing.float16, "Cast"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_graph(tmp_path_factory.mktemp("float"), "bert", num_hidden_layers=1)


def written(writer, operator, original, folder):
    writer(original, path := folder / "model.onnx")
    assert operator in {node.op_type for node in onnx.load(path).graph.node}
    return path


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def states(session):
    feeds = padded_batch()
    return session.run(None, feeds)[0][feeds["attention_mask"] == 1]


@pytest.mark.parametrize("name", ROUNDING_ACTIVATIONS)
def test_it_is_nearer_to_the_float_model_than_stock_is(name, original, tmp_path, notices):
    path = written(*ROUNDING_ACTIVATIONS[name], original, tmp_path)
    expected = states(stock(original))
    assert distance(states(ours(path)), expected) < distance(states(stock(path)), expected)
    assert not notices()


@pytest.mark.parametrize("name", WEIGHTS_ONLY)
def test_it_computes_what_stock_does_with_float_activations(name, original, tmp_path, notices):
    path = written(*WEIGHTS_ONLY[name], original, tmp_path)
    assert distance(states(ours(path)), states(stock(path))) < TOLERANCE
    assert not notices()


def test_a_relu_that_the_quantizer_left_to_a_range_is_kept(tmp_path, notices):
    original = save_graph(tmp_path / "float", "bert", num_hidden_layers=1, hidden_act="relu")
    path = written(static("MatMul", "Add", "Relu"), "QuantizeLinear", original, tmp_path)
    assert "Relu" not in {node.op_type for node in onnx.load(path).graph.node}
    expected = states(stock(original))
    assert distance(states(ours(path)), expected) < 2 * TOLERANCE
    assert not notices()


def with_ranges(factors, original, folder):
    """The activations' ranges are stretched by these factors, in turn."""
    path = written(static("MatMul"), "QuantizeLinear", original, folder)
    model = onnx.load(path)
    scales = (node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear")
    factors = dict(zip(scales, itertools.cycle(factors)))
    for tensor in model.graph.initializer:
        if tensor.name in factors:
            scale = onnx.numpy_helper.to_array(tensor) * np.float32(factors[tensor.name])
            tensor.CopyFrom(onnx.numpy_helper.from_array(scale, tensor.name))
    onnx.save(model, path)
    return path


def test_ranges_that_change_the_results_are_left_to_stock(original, tmp_path, notices):
    path = with_ranges([1 / 8], original, tmp_path)
    assert_same([states(ours(path))], [states(stock(path))])
    (notice,) = notices()
    assert "QuantizeLinear nodes clip" in notice


def test_clipping_that_the_rounding_drowns_is_left_out(original, tmp_path, notices):
    path = with_ranges([1 / 3, 32, 32], original, tmp_path)
    assert distance(states(ours(path)), states(stock(original))) < 2 * TOLERANCE
    assert not notices()


def test_what_is_not_understood_runs_on_stock_and_inspect_says_why(original, tmp_path, cli):  # noqa: F811
    writer = static("MatMul", quant_format=QuantFormat.QOperator)
    path = written(writer, "QLinearMatMul", original, tmp_path)
    assert_same([states(ours(path))], [states(stock(path))])
    assert "does not fuse this graph: it computes on integers" in cli("inspect", path).out


def test_an_image_models_quantized_convolution(tmp_path, notices):
    model = make_model("vit", "none", image_size=24, patch_size=8, num_hidden_layers=1)
    images = torch.randn((3, 3, 24, 24), generator=torch.Generator().manual_seed(0))
    original = tmp_path / "float.onnx"
    with pytest.warns():  # That this exporter is the older one.
        torch.onnx.export(
            model, (images,), original, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False
        )
    path = written(dynamic(weight_type=QuantType.QUInt8), "ConvInteger", original, tmp_path)
    actual, theirs, expected = (
        session.run(None, {"x": images.numpy()})[0]
        for session in (ours(path), stock(path), stock(original))
    )
    assert distance(actual, expected) < distance(theirs, expected)
    assert not notices()


def test_the_hubs_quantized_file(tmp_path):
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/*"])
    graphs = [f"{folder}/onnx/model{suffix}.onnx" for suffix in ("", "_quantized")]
    fused = amx.optimize_model(graphs[1], tmp_path / "fused")
    texts = ["How do I reset my PIN?", "The card has not come, and I ordered it a month ago.", "Hi"]

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    feeds = dict(tokenizer(texts, padding=True, return_tensors="np"))
    sums = [
        (stock(x).run(None, feeds)[0] * feeds["attention_mask"][..., None]).sum(1) for x in graphs
    ]
    expected, theirs = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in sums)
    assert distance(amx.Embedder(fused).encode(texts), expected) < distance(theirs, expected)
    assert (fused / "model.onnx_data").stat().st_size < 36e6  # The embeddings stay bytes.


def stored_integers(path):
    """The codes, less their zeros, and the scales of each matrix."""
    graph = onnx.load(path).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    return [
        (stored[name].astype("f") - stored[zeros], stored[name.replace("quantized", "scale")])
        for _, name, _, zeros in (x.input for x in graph.node if x.op_type == "MatMulInteger")
    ]


def packed_rows(path):
    fused = onnx.load(amx.optimize_model(path, path.parent / "fused") / "model.onnx")
    packed = [onnx.numpy_helper.to_array(x) for x in fused.graph.initializer if "packed" in x.name]
    return {tuple(row) for x in packed for row in _native.unpack_weights(x)}


@pytest.mark.parametrize("options", [{"per_channel": True}, {"weight_type": QuantType.QUInt8}])
def test_optimize_packs_the_stored_integers(options, original, tmp_path):
    path = written(dynamic(**options), "MatMulInteger", original, tmp_path)
    matrices = [codes * scales for codes, scales in stored_integers(path)]
    assert packed_rows(path) == {tuple(row) for matrix in matrices for row in matrix.T}


def test_a_factor_after_a_product_goes_into_its_scales(tmp_path):
    class Scaled(torch.nn.Linear):
        def forward(self, x, _):
            return super().forward(x) * factors

    torch.manual_seed(0)
    factors = torch.randn(301)  # Too many for a Head, which keeps floats.
    original = save_graph(tmp_path / "float", "bert", Scaled(72, 301), num_hidden_layers=1)
    path = written(dynamic(), "MatMulInteger", original, tmp_path)
    codes, scale = stored_integers(path)[-1]
    assert set(map(tuple, (codes * (scale * factors.numpy())).T)) < packed_rows(path)
