"""`ort-amx inspect`: its counts against ones worked out by hand, and its messages."""

import json
import re
import shutil

import onnx
import pytest
from safetensors.torch import load_file

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.tools.inspection import report
from onnxruntime_ep_amx.tools.inspection.roofline import Roofline, measure_roofline
from tests.cli.conftest import cli  # noqa: F401
from tests.provider.graphs import INPUTS, OUTPUTS, QKV, every_kernel, make_model, normal, weights
from tests.support.checkpoints import AWKWARD, DECODER, make_checkpoint
from tests.support.families import FAMILIES, WINDOW
from tests.support.graphs import unstacked
from tests.support.hybrids import make_hybrid

AMX, CPU = "AmxExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def inspect(cli, monkeypatch):  # noqa: F811
    """Runs the command on a machine of known rates. Returns its words, and the costs of one run."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setattr(report, "measure_roofline", lambda *_: Roofline(200e9, 100e9, 20e9))
    counted = {}
    print_costs = report._print_costs

    def record(costs, runs, roofline):
        counted.update({key: (x.operations / runs, x.bytes / runs) for key, x in costs.items()})
        print_costs(costs, runs, roofline)

    monkeypatch.setattr(report, "_print_costs", record)

    def run(model, *arguments, status=0):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, "model.onnx")
            model = "model.onnx"
        result = cli("inspect", model, "--threads", 1, *arguments, status=status)
        return re.sub(" +", " ", result.out + result.err), counted

    return run


def perceptron():
    body = '["[bold]first"] p = Gemm(x, w, b)  r = Relu(p)  [head] y = MatMul(r, h)'
    constants = {"w": weights(), "b": normal(OUTPUTS), "h": weights(OUTPUTS, 3)}
    return make_model(body, f"float[rows, {INPUTS}] x", "float[rows, 3] y", **constants)


@pytest.mark.parametrize(("rows", "bound"), [(1, "memory"), (300, "compute")])
def test_an_unmodified_model(outruns_stock, inspect, rows, bound):
    text, costs = inspect(perceptron(), "--batch", rows)
    assert f"Input x float [rows,{INPUTS}]" in text
    assert "Output y float [rows,3]" in text
    assert "Amx constant weights, bias, ReLU 1 Gemm" in text
    assert re.search("CPU it has under 256 inputs or outputs.* 1 MatMul", text)
    assert re.search(f"MatMul, Gemm Amx 1 .* {bound}", text)
    packed = _native.packed_size(OUTPUTS, INPUTS, "bf16")
    assert costs == {
        (AMX, "MatMul, Gemm"): (
            2 * rows * INPUTS * OUTPUTS,
            packed + 4 * rows * (INPUTS + OUTPUTS),
        ),
        (CPU, "MatMul"): (2 * rows * OUTPUTS * 3, 4 * (OUTPUTS * 3 + rows * (OUTPUTS + 3))),
    }


def test_every_node_by_name(outruns_stock, inspect):
    text, _ = inspect(perceptron(), "--nodes")
    assert "Amx [bold]first Gemm constant weights, bias, ReLU" in text
    assert "CPU head MatMul it has under 256" in text


def test_a_fused_model(inspect, tmp_path):
    batch, tokens, checkpoint = 3, 10, make_checkpoint(tmp_path / "checkpoint")
    with unstacked():
        parts = amx.export_model(checkpoint, tmp_path / "parts")
    text, costs = inspect(parts, "--batch", batch, "--tokens", tokens)
    assert re.search("Amx a fused operator .*2 Mlp", text)
    hidden, queries = AWKWARD["hidden_size"], AWKWARD["num_attention_heads"] * DECODER["head_dim"]
    # Of the two layers, the last runs for one token of each text.
    assert costs[AMX, "Linear"][0] == 2 * batch * (tokens + 1) * queries * hidden
    assert costs[AMX, "Attention"][0] == 4 * queries * batch * (sum(range(tokens + 1)) + tokens)
    mlp = 2 * batch * (tokens + 1) * 3 * hidden * AWKWARD["intermediate_size"]
    assert costs[AMX, "Mlp"][0] == mlp
    assert costs[CPU, "Gather"][1] < 4 * AWKWARD["vocab_size"] * hidden

    whole = amx.export_model(checkpoint, tmp_path / "whole")
    of_parts = sum(costs[AMX, name][0] for name in ("QkvProjection", "Attention", "Linear", "Mlp"))
    text, costs = inspect(whole, "--batch", batch, "--tokens", tokens)
    assert re.search("Amx a fused operator .*1 Layers", text)
    assert costs[AMX, "Layers"][0] == of_parts


@pytest.mark.parametrize(
    ("family", "recurrent"), [("lfm2", 0), ("qwen3_5_text", 2 * 3 * 4 * 20 * 70)]
)
def test_recurrent_layers(inspect, tmp_path, family, recurrent):
    """A lone token meets each matrix of the layers once, and one key in each that attends."""
    checkpoint = make_hybrid(tmp_path / "checkpoint", family)
    tensors = load_file(checkpoint / "model.safetensors")
    matrices = sum(x.numel() for name, x in tensors.items() if "layers" in name and x.ndim == 2)
    attention = sum(2 * x.shape[1] for name, x in tensors.items() if "self_attn.o" in name)
    _, costs = inspect(amx.export_model(checkpoint, tmp_path / "out"), "--tokens", 1)
    assert costs[AMX, "Layers"][0] == 2 * (matrices + attention + recurrent)


def test_joint_gemms_and_residuals(outruns_stock, inspect):
    text, costs = inspect(every_kernel(), "--batch", 2, "--tokens", 5)
    assert "Amx constant weights, residual 1 MatMul" in text
    multiplies = INPUTS * sum(QKV.values()) + 2 * QKV["v"] * OUTPUTS
    assert costs[AMX, "MatMul, Gemm"][0] == 2 * 2 * 5 * multiplies


def test_bidirectional_attention_with_and_without_a_window(inspect, tmp_path):
    checkpoint = FAMILIES["modernbert"].save(tmp_path / "checkpoint", head="tag")
    tokens = 2 * WINDOW + 5
    with unstacked():
        _, costs = inspect(amx.export_model(checkpoint, tmp_path / "parts"), "--tokens", tokens)
    near = sum(abs(i - j) <= WINDOW for i in range(tokens) for j in range(tokens))
    pairs = 2 * tokens**2 + 2 * near  # Of the four layers, the first and the last are global.
    width = json.loads((checkpoint / "config.json").read_text())["hidden_size"]
    assert costs[AMX, "Attention"][0] == pytest.approx(4 * width * pairs)
    of_parts = sum(costs[AMX, name][0] for name in ("QkvProjection", "Attention", "Linear", "Mlp"))
    _, costs = inspect(amx.export_model(checkpoint, tmp_path / "whole"), "--tokens", tokens)
    assert costs[AMX, "Layers"][0] == pytest.approx(of_parts)


def test_damaged_weights_are_named(inspect, exported, tmp_path):
    folder = shutil.copytree(exported("classifier").folder, tmp_path / "copy")
    with (folder / "model.onnx_data").open("r+b") as file:
        file.write(b"damage")
    assert "model.onnx_data does not match its checksum" in inspect(folder, status=1)[0]


def test_standard_attention(inspect, exported):
    _, costs = inspect(exported("classifier", fuse=False).folder, "--tokens", 10)
    queries = AWKWARD["num_attention_heads"] * DECODER["head_dim"]
    assert costs[CPU, "Attention"][0] == 2 * 4 * queries * 10 * 10


def test_a_back_end_that_takes_nothing_says_so(inspect, monkeypatch):
    monkeypatch.setenv("ORT_AMX_ISA", "portable")
    text, _ = inspect(perceptron())
    assert "running 0 fused operators and 0 of 2 MatMul and Gemm nodes: the portable" in text


def test_bad_input_names_its_cause(inspect, exported, tmp_path):
    (tmp_path / "notes.onnx").write_text("no model")
    unknown = make_model("y = com.microsoft.Unheard(x)")
    unranked = make_model("y = Relu(x)", "float[] x", "float[] y")
    for arguments, cause in [
        (["missing.onnx"], "Cannot read"),
        (["notes.onnx"], "is not an ONNX model"),
        ([unknown], "Unheard"),
        ([unranked], "Cannot make up the input x"),
        ([exported("classifier").folder, "--tokens", 2000], "try other --batch or --tokens"),
        ([exported("classifier").folder, "--batch", 10**12], "try other --batch or --tokens"),
    ]:
        assert cause in inspect(*arguments, status=1)[0]


@pytest.mark.parametrize("weight_format", ["bf16", "int8"])
def test_the_roofline_is_measured(weight_format):
    rates = vars(measure_roofline(1, weight_format)).values()
    assert all(0 < rate < float("inf") for rate in rates)
