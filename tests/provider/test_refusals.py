"""What the provider leaves runs as in stock ONNX Runtime, bit for bit, and the log says why."""

import numpy as np
import pytest

from tests.provider.graphs import (
    INPUTS,
    OUTPUTS,
    check,
    claims,
    make_model,
    normal,
    open_session,
    weights,
)

MATMUL = "y = MatMul(x, w)"


def spoilt(value):
    matrix = weights()
    matrix[-1, -1] = value
    return matrix


def case(reason, body=MATMUL, inputs="float[] x", outputs="float[] y", feeds=None, **constants):
    model = make_model(body, inputs, outputs, **({"w": weights()} | constants))
    return pytest.param(reason, model, feeds or {"x": normal(7, INPUTS)}, id=reason)


CASES = [
    case("under 256 inputs or outputs", w=weights(INPUTS, 255)),
    case("under 256 inputs or outputs", w=weights(255, OUTPUTS), feeds={"x": normal(7, 255)}),
    case("not all finite", w=spoilt(np.inf)),
    case("not all finite", w=spoilt(np.nan)),
    case("not a float32 matrix", w=np.stack([weights()] * 2)),
    case(
        "not a float32 matrix",
        inputs="double[] x",
        outputs="double[] y",
        w=weights().astype(np.float64),
        feeds={"x": normal(7, INPUTS).astype(np.float64)},
    ),
    case("no constant weights", "y = Gemm<transB = 1>(x, x)"),
    case(
        "an input can override",
        inputs=f"float[] x, float[{INPUTS}, {OUTPUTS}] w",
        feeds={"x": normal(7, INPUTS), "w": weights(seed=1)},
    ),
    case("input is transposed", "y = Gemm<transA = 1>(x, w)", feeds={"x": normal(INPUTS, 7)}),
    case(
        "input is transposed",
        "t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(t, w)",
        feeds={"x": normal(2, INPUTS, 7)},
    ),
    case("not a constant bias", "y = Gemm(x, w, b)", b=normal(7, OUTPUTS)),
]


@pytest.mark.parametrize(("reason", "model", "feeds"), CASES)
def test_left_with_a_reason(outruns_stock, capfd, reason, model, feeds):
    check(model, **feeds)
    open_session(model, log_level=1)
    assert reason in capfd.readouterr().err


def test_a_gemm_deeper_than_the_kernels_allow(capfd):
    model = make_model(MATMUL, w=np.ones((65_537, 256), np.float32))
    session = open_session(model, log_level=1)
    assert "over 65536 inputs" in capfd.readouterr().err
    assert (session.run(None, {"x": np.ones((1, 65_537), np.float32)})[0] == 65_537).all()


def test_the_portable_back_end_takes_nothing_and_warns(monkeypatch, capfd):
    monkeypatch.setenv("ORT_AMX_ISA", "portable")
    model = make_model(MATMUL, w=weights())
    check(model)
    open_session(model, log_level=2)
    assert "0 of 1 MatMul and Gemm nodes: the portable back end" in capfd.readouterr().err


def test_a_small_model_is_left_whole_and_warns(outruns_stock, monkeypatch, capfd):
    monkeypatch.delenv("ORT_AMX_SMALL_MODELS")
    assert claims(open_session(make_model("y = MatMul(x, w)", w=weights()), log_level=2)) == []
    assert "ORT_AMX_SMALL_MODELS=1" in capfd.readouterr().err


def test_the_log_says_what_was_taken_only_when_asked(outruns_stock, capfd):
    body = "p = Gemm(x, w, b) r = Relu(p) y = MatMul(r, head)"
    model = make_model(body, w=weights(), b=normal(OUTPUTS), head=weights(OUTPUTS, 3))
    open_session(model, log_level=2)
    assert capfd.readouterr().err == ""
    open_session(model, log_level=1)
    log = capfd.readouterr().err
    assert "took Gemm '': constant weights, bias, ReLU" in log
    assert "1 of 2 MatMul and Gemm nodes" in log
