"""Encoders as other exporters write them. The pairs of family and exporter cover each spelling."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from onnxruntime.transformers import fusion_options, optimizer
from sentence_transformers import SentenceTransformer

from onnxruntime_ep_amx import Classifier, Embedder
from onnxruntime_ep_amx.graph_passes import NotFusable, fuse
from onnxruntime_ep_amx.graph_passes.building import Before
from onnxruntime_ep_amx.graph_passes.checks import check_valid
from onnxruntime_ep_amx.graph_passes.rewriting import nodes_of, replace
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.onnx_files import load_model, save_model
from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.support.checkpoints import make_model
from tests.support.families import CASES
from tests.support.graphs import fuse_unpacked, interpret, stacked_layers, torch_export
from tests.support.reference import (
    FP32_TOLERANCE,
    load_reference,
    padded,
    random_rows,
    relative_error,
)

ROWS = random_rows([61, 2, 17])
# Our kernels round operands to 16 bits, in each of two layers' six GEMMs.
KERNEL_TOLERANCE = 12**0.5 * 2.0**-8


def batch_for(graph):
    feeds = padded(ROWS, pad_id=1)
    if any(value.name == "token_type_ids" for value in graph.inputs):
        feeds["token_type_ids"] = np.indices((3, 61))[1] // 9 % 2
    return feeds


def names(graph):
    return [value.name for value in (*graph.inputs, *graph.outputs)]


def fused_like(reference, path, tolerance=FP32_TOLERANCE):
    """The report, once every layer is seen to be fused and to compute what transformers does."""
    model = load_model(path)
    check_valid(model)
    before, feeds = names(model.graph), batch_for(model.graph)
    report = fuse_unpacked(model, max_length=200)
    assert names(model.graph) == before
    layers = reference.config.num_hidden_layers
    assert report.fused["Attention"] == report.fused["Mlp"] == layers

    with torch.no_grad():
        outputs = reference(**{name: torch.tensor(array) for name, array in feeds.items()})
    for actual, expected in zip(interpret(model, feeds), outputs.values(), strict=True):
        assert relative_error(actual, expected.numpy()) < tolerance
    return report


def contrib_operators(path):
    return {node.op_type for node in load_model(path).graph if node.domain}


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("bert", set()),
        ("distilbert", {"Attention", "BiasGelu", "SkipLayerNormalization"}),
        ("modernbert", {"Gelu", "SkipLayerNormalization"}),
        ("deberta-v3", set()),
    ],
)
def test_optimum(optimum, name, holds):
    path = optimum / name / "graph" / "model.onnx"
    assert holds <= contrib_operators(path)
    report = fused_like(load_reference(optimum / name / "checkpoint"), path)
    assert not report.left and not report.causal


def test_onnx_runtimes_optimizer_with_its_other_options(optimum, tmp_path):
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = options.enable_gelu_approximation = True
    source, path = optimum / "bert" / "graph" / "model.onnx", tmp_path / "model.onnx"
    optimizer.optimize_model(str(source), "bert", 6, 72, options, 0).save_model_to_file(str(path))
    assert {"EmbedLayerNormalization", "FastGelu", "MultiHeadAttention"} <= contrib_operators(path)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(
        optimum / "bert" / "checkpoint", hidden_act="gelu_new"
    )
    assert not fused_like(reference, path).left


def test_a_graph_that_a_session_saved(optimum, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(tmp_path / "model.onnx")
    ort.InferenceSession(optimum / "deberta-v3" / "graph" / "model.onnx", options)
    assert "FusedMatMul" in contrib_operators(path)
    assert not fused_like(load_reference(optimum / "deberta-v3" / "checkpoint"), path).left


def masked_again(op, softmax):
    """As transformers' XSoftmax was exported."""
    hidden = softmax.inputs[0].producer().inputs[0]
    return op.Where(hidden, 0.0, op.Softmax(*softmax.inputs))


def blind_to_itself(op, softmax):
    columns = op.Range(0, op.Gather(op.Shape(*softmax.inputs), 2), 1)
    return op.Where(op.Equal(columns, op.Unsqueeze(columns, [1])), 0.0, op.Softmax(*softmax.inputs))


def offset_by_column(op, gather):
    data, index = gather.inputs
    columns = op.Range(0, op.Gather(op.Shape(index), 2), 1)
    return op.GatherElements(data, op.Mod(op.Add(index, columns), 32), axis=-1)


@pytest.mark.parametrize(
    ("op_type", "change", "reason"),
    [
        ("Softmax", masked_again, None),
        ("Softmax", blind_to_itself, "not causal, full or a sliding window"),
        ("GatherElements", offset_by_column, "no function of distance"),
    ],
)
def test_a_changed_deberta_computes_what_it_did(optimum, op_type, change, reason):
    model = load_model(optimum / "deberta-v3" / "graph" / "model.onnx")
    node = nodes_of(model.graph, op_type)[0]
    replace(node.outputs[0], change(Before(node), node))
    ir.external_data.load_to_model(model)
    feeds = batch_for(model.graph)
    (expected,) = ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)
    report = fuse_unpacked(model, max_length=200)
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE
    assert reason in report.notes[0] if reason else not report.left


def test_a_branch_that_long_rows_take_is_refused(optimum):
    model = load_model(optimum / "deberta-v3" / "graph" / "model.onnx")
    node = nodes_of(model.graph, "If")[0]
    op = Before(node)
    node.replace_input_with(0, op.Greater(op.Gather(op.Shape(model.graph.inputs[0]), 1), 100))
    with pytest.raises(NotFusable, match="different branches"):
        fuse(model, max_length=200)


class Positional(torch.nn.Module):
    """TorchScript takes inputs by position, and gives a tuple."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *arguments, **keywords):
        inputs = dict(zip(self.names, arguments, strict=False)) | keywords
        return tuple(self.model(**inputs).values())


def script_export(model, path, inputs, opset):
    axes = {
        name: {0: "batch"} | ({1: "length"} if x.ndim == 2 else {}) for name, x in inputs.items()
    }
    with pytest.warns():  # That this exporter is the older one.
        torch.onnx.export(
            Positional(model, list(inputs)).eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes=axes,
            opset_version=opset,
            dynamo=False,
        )
    return path


def tiny(name, head, **config):
    model = make_model(CASES[name].family, head, **CASES[name].config | config)
    model.config.use_cache = False
    return model


def example_inputs(*extra):
    feeds = padded(random_rows([7, 5]))
    feeds |= dict.fromkeys(extra, 0 * feeds["input_ids"])
    return {name: torch.tensor(array) for name, array in feeds.items()}


@pytest.mark.parametrize(
    ("name", "head", "opset", "extra"),
    [
        ("bert", "none", 11, ["token_type_ids"]),
        ("mpnet", "none", 14, []),
        ("embeddinggemma", "none", 17, []),
    ],
)
def test_torchscript(name, head, opset, extra, tmp_path):
    model = tiny(name, head)
    model.set_attn_implementation("eager")
    fused_like(model, script_export(model, tmp_path / "model.onnx", example_inputs(*extra), opset))


@pytest.mark.parametrize(
    ("name", "head", "opset"), [("roberta", "tag", 20), ("mpnet", "score", 23)]
)
def test_dynamo(name, head, opset, tmp_path):
    model = tiny(name, head, num_hidden_layers=1)
    assert not fused_like(model, torch_export(model, tmp_path / "model.onnx", opset=opset)).left


def test_the_position_table_limits_the_length(tmp_path):
    """With no config, and with one of fewer positions than the longest row of the final check."""
    model = tiny("roberta", "score", max_position_embeddings=64)
    path = script_export(model, tmp_path / "model.onnx", example_inputs(), 17)
    assert fuse(load_model(path)).max_length == 62
    model.config.save_pretrained(tmp_path)
    session = open_session(optimize_model(path, tmp_path / "out") / "model.onnx")
    with torch.no_grad():
        feeds = padded(ROWS, pad_id=1)
        expected = model(**{name: torch.tensor(array) for name, array in feeds.items()}).logits
    assert relative_error(session.run(None, feeds)[0], expected.numpy()) < KERNEL_TOLERANCE


def test_labels_of_one_name_are_kept_apart(tmp_path, capsys):
    checkpoint = CASES["bert"].save(tmp_path, id2label={0: "crane", 1: "owl", 2: "crane"})
    inputs = example_inputs("token_type_ids")
    path = script_export(load_reference(checkpoint), tmp_path / "model.onnx", inputs, 17)
    (prediction,) = Classifier(optimize_model(path, tmp_path / "out")).predict(["good"])
    assert prediction.scores.keys() == {"crane (0)", "owl", "crane (2)"}
    assert "several labels are named 'crane'" in capsys.readouterr().err


def test_a_pooler_beside_the_hidden_states_reads_the_first_place(tmp_path):
    model = tiny("mpnet", "none")
    fused = load_model(script_export(model, tmp_path / "model.onnx", example_inputs(), 17))
    fuse(fused)
    session = open_session(save_model(fused, tmp_path))
    feeds = padded(ROWS, "left", 1)
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(array) for name, array in feeds.items()})
    for actual, expected in zip(session.run(None, feeds), outputs.values(), strict=True):
        assert relative_error(actual, expected.numpy()) < KERNEL_TOLERANCE


def test_float16_outputs_can_keep_their_type(tmp_path):
    half = tiny("distilbert", "score", num_hidden_layers=1).half()
    path = torch_export(half, tmp_path / "half.onnx")
    results = []
    for keep in (False, True):
        model = load_model(path)
        fuse(model, keep_output_types=keep)
        (tmp_path / str(keep)).mkdir()
        results += open_session(save_model(model, tmp_path / str(keep))).run(None, padded(ROWS))
    assert [result.dtype for result in results] == [np.float32, np.float16]
    np.testing.assert_array_equal(results[0].astype(np.float16), results[1])


def test_vit(tmp_path):
    model = make_model("vit", "none", image_size=40, patch_size=8)
    with torch.no_grad():
        model.embeddings.patch_embeddings.projection.weight /= 8
    images = torch.randn((5, 3, 40, 40), generator=torch.Generator().manual_seed(0))
    path = script_export(model, tmp_path / "model.onnx", {"pixel_values": images[:2]}, 14)
    graph = onnx.load(path)
    for dim, name in zip(graph.graph.input[0].type.tensor_type.shape.dim, "bchw", strict=True):
        dim.dim_param = name  # As Optimum declares it.
    onnx.save(graph, path)

    fused = optimize_model(path, tmp_path / "out") / "model.onnx"
    assert len(stacked_layers(load_model(fused).graph)) == 2
    session = open_session(fused)
    results = session.run(None, {"pixel_values": images.numpy()})
    alone = session.run(None, {"pixel_values": images.numpy()[3:4]})
    with torch.no_grad():
        for result, single, expected in zip(results, alone, model(images).values(), strict=False):
            assert relative_error(result, expected.numpy()) < KERNEL_TOLERANCE
            assert relative_error(single, result[3:4]) < KERNEL_TOLERANCE


def test_the_hubs_onnx_folder(tmp_path):
    folder = snapshot_download(
        "Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"]
    )
    texts = ["How do I reset my PIN?", "Café au lait, s'il vous plaît", "A longer one. " * 20]
    fused = optimize_model(folder, tmp_path / "out")
    assert len(stacked_layers(load_model(fused / "model.onnx").graph)) == 6
    reference = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    # The errors of six layers add up to the root of three times those of two.
    error = relative_error(Embedder(fused).encode(texts), reference.encode(texts))
    assert error < 3**0.5 * KERNEL_TOLERANCE
