"""The standard GEMMs that the provider takes, and what it takes with them."""

import numpy as np
import onnx
import pytest

import onnxruntime_ep_amx as amx
from tests.provider.graphs import (
    INPUTS,
    OUTPUTS,
    QKV,
    check,
    claims,
    make_model,
    normal,
    open_session,
    run_stock,
    weights,
)

pytestmark = pytest.mark.usefixtures("outruns_stock")

ANY_RANK = {"inputs": "float[] x", "outputs": "float[] y"}
SEQUENCES = {"inputs": "float[B, T, K] x", "outputs": "float[B, T, M] y"}


@pytest.mark.parametrize("leading", [(), (1,), (0,), (801,), (2, 0), (3, 5), (2, 3, 11)])
def test_matmul_on_any_shape(isa, leading):
    model = make_model("y = MatMul(x, w)", **ANY_RANK, w=weights())
    check(model, "MatMul", x=normal(*leading, INPUTS))


@pytest.mark.parametrize("terms", ["p, b", "b, p"])
def test_matmul_takes_its_bias(terms):
    body = f"p = MatMul(x, w) y = Add({terms})"
    model = make_model(body, **SEQUENCES, w=weights(), b=normal(OUTPUTS))
    check(model, "MatMul Add", x=normal(2, 5, INPUTS))


@pytest.mark.parametrize("shape", [(5, OUTPUTS), (5, 1), (1, 1, 1, OUTPUTS)])
def test_an_addend_that_is_no_bias_is_added_by_the_cpu_provider(shape):
    model = make_model("p = MatMul(x, w) y = Add(p, b)", **ANY_RANK, w=weights(), b=normal(*shape))
    check(model, "MatMul", x=normal(2, 5, INPUTS))


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("bias", [(), (1,), (OUTPUTS,), (1, OUTPUTS)])
def test_gemm(transposed, bias):
    body = f"y = Gemm<alpha = 0.3, beta = -2.0, transB = {transposed}>(x, w, b)"
    check(make_model(body, w=weights().T if transposed else weights(), b=normal(*bias)), "Gemm")


SCALARS = {"half": 0.5, "one": 1.0, "root2": 2**0.5, "three": 3.0, "c": 0.044715, "k": 0.797885}
ACTIVATIONS = {
    "relu": "y = Relu(p)",
    "gelu": "y = Gelu(p)",
    "tanh gelu": 'y = Gelu<approximate = "tanh">(p)',
    "contributed gelu": "y = com.microsoft.Gelu(p)",
    "contributed tanh gelu": "y = com.microsoft.FastGelu(p)",
    "silu": "s = Sigmoid(p) y = Mul(p, s)",
    "spelled gelu": "d = Div(p, root2) e = Erf(d) a = Add(e, one) m = Mul(p, a) y = Mul(m, half)",
    "halved first": "h = Mul(half, p) d = Div(p, root2) e = Erf(d) a = Add(one, e) y = Mul(h, a)",
    "spelled tanh gelu": """h = Mul(p, half) q = Pow(p, three) r = Mul(q, c) s = Add(p, r)
                            t = Mul(s, k) u = Tanh(t) a = Add(u, one) y = Mul(h, a)""",
}


@pytest.mark.parametrize("body", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations(body):
    # An identity matrix and whole sixteenths are exact in bf16, and within 2^-15 in int16. So the
    # error is the activation's, and the two GELUs, up to 5e-4 apart, cannot pass for each other.
    x = np.zeros((129, INPUTS), np.float32)
    x[:, 0] = np.arange(-64, 65) / 16
    model = make_model(f"p = MatMul(x, w) {body}", w=np.eye(INPUTS, dtype="f"), **SCALARS)
    (stock,) = run_stock(model, {"x": x})
    session = open_session(model)
    np.testing.assert_allclose(session.run(None, {"x": x})[0], stock, rtol=2**-15, atol=1e-6)
    parts = session.get_provider_graph_assignment_info()
    assert [part.ep_name for part in parts] == ["AmxExecutionProvider"]


def test_gelu_before_opset_20_with_its_bias():
    body = f"z = MatMul(x, w) p = Add(b, z) {ACTIVATIONS['spelled gelu']}"
    model = make_model(body, **SEQUENCES, opset=11, w=weights(), b=normal(OUTPUTS), **SCALARS)
    check(model, "MatMul Add Div Erf Add Mul Mul", x=normal(2, 5, INPUTS))


@pytest.mark.parametrize("operator", ["BiasGelu", "FastGelu"])
def test_the_biased_activations_of_the_runtimes_optimizer(operator):
    x = np.zeros((1, 129, INPUTS), np.float32)  # Exact, as above.
    x[..., 0] = np.arange(-64, 65) / 16
    body = f"p = MatMul(x, w) y = com.microsoft.{operator}(p, b)"
    model = make_model(body, **SEQUENCES, w=np.eye(INPUTS, dtype="f"), b=normal(INPUTS))
    session = open_session(model)
    assert claims(session) == [f"{operator} MatMul"]
    ours, stock = session.run(None, {"x": x}), run_stock(model, {"x": x})
    np.testing.assert_allclose(ours, stock, rtol=2**-15, atol=2**-13)


def projections(widths):
    body = " ".join(f"{name} = MatMul(x, w{name})" for name in widths)
    body = body.replace("k = MatMul(x, wk)", "p = MatMul(x, wk) k = Add(p, b)")
    matrices = {f"w{x}": weights(INPUTS, widths[x], seed) for seed, x in enumerate(widths)}
    outputs = ", ".join(f"float[] {name}" for name in widths)
    return make_model(body, "float[] x", outputs, b=normal(widths["k"]), **matrices)


@pytest.mark.parametrize("leading", [(), (2, 0), (3, 5), (801,)])
def test_q_k_and_v_together(isa, leading):
    check(projections(QKV), "MatMul MatMul MatMul Add", x=normal(*leading, INPUTS))


@pytest.mark.parametrize("order", ["kqv", "vkq"])
def test_q_k_and_v_in_any_order(order):
    check(projections({name: QKV[name] for name in order}), "MatMul MatMul MatMul Add")


@pytest.mark.parametrize("widths", [QKV | {"v": 288}, QKV | {"q": 300}])
def test_other_readers_of_one_value_run_apart(widths):
    check(projections(widths), "MatMul Add", *["MatMul"] * (len(widths) - 1))


def with_residual(body, declared="C, U"):
    inputs = f"float[B, T, K] x, float[{declared}, {OUTPUTS}] r"
    return make_model(body, inputs, "float[] y", w=weights(), b=normal(OUTPUTS))


@pytest.mark.parametrize("terms", ["a, r", "r, a"])
def test_a_residual_comes_after_the_activation(isa, terms):
    model = with_residual(f"p = MatMul(x, w) s = Add(p, b) a = Relu(s) y = Add({terms})")
    check(model, "MatMul Add Relu Add", x=normal(2, 5, INPUTS), r=normal(2, 5, OUTPUTS))


@pytest.mark.parametrize(
    ("x", "r"), [((2, 5), (1, 5)), ((2, 5), (2, 1)), ((1, 5), (3, 1)), ((1, 0), (3, 1))]
)
def test_a_residual_that_turns_out_to_be_broadcast(x, r):
    model = with_residual("p = MatMul(x, w) y = Add(p, r)")
    check(model, "MatMul Add", x=normal(*x, INPUTS), r=normal(*r, OUTPUTS))


def test_a_residual_that_cannot_be_broadcast_is_refused():
    session = open_session(with_residual("p = MatMul(x, w) y = Add(p, r)"))
    with pytest.raises(Exception, match="residual cannot be broadcast"):
        session.run(None, {"x": normal(2, 5, INPUTS), "r": normal(2, 4, OUTPUTS)})


@pytest.mark.parametrize(("declared", "r"), [("1, U", (1, 5)), ("U", (5,))])
def test_a_term_that_is_known_to_be_broadcast_is_left(declared, r):
    model = with_residual("p = MatMul(x, w) y = Add(p, r)", declared)
    check(model, "MatMul", x=normal(2, 5, INPUTS), r=normal(*r, OUTPUTS))


def test_the_input_may_be_the_residual():
    body = "p = MatMul(x, w) y = Add(x, p)"
    model = make_model(body, f"float[B, T, {INPUTS}] x", "float[] y", w=weights(INPUTS, INPUTS))
    check(model, "MatMul Add", x=normal(2, 5, INPUTS))


def test_a_sum_of_two_gemms_is_taken_once():
    body = "a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b)"
    model = make_model(body, **SEQUENCES, w=weights(), v=weights(seed=1))
    check(model, "MatMul Add", "MatMul", x=normal(2, 5, INPUTS))


@pytest.mark.parametrize(
    "body",
    [
        "y = Tanh(p)",
        "d = Div(p, three) e = Erf(d) a = Add(e, one) m = Mul(p, a) y = Mul(m, half)",
        "m = Mul(p, three) s = Sigmoid(m) y = Mul(p, s)",
        "s = Sigmoid(p) m = Mul(p, s) y = Max(m, s)",
        "r = Relu(p) y = Sub(r, p)",
    ],
)
def test_look_alikes_and_activations_with_other_readers_are_left(body):
    check(make_model(f"p = MatMul(x, w) {body}", opset=13, w=weights(), **SCALARS), "MatMul")


@pytest.mark.parametrize(("output", "claim"), [("z", "MatMul"), ("p", "MatMul Add")])
def test_a_value_that_leaves_the_model_ends_the_claim(output, claim):
    outputs = f"float[B, T, M] y, float[B, T, M] {output}"
    body = "z = MatMul(x, w) p = Add(z, b) y = Relu(p)"
    model = make_model(body, SEQUENCES["inputs"], outputs, w=weights(), b=normal(OUTPUTS))
    check(model, claim, x=normal(2, 5, INPUTS))


def test_weights_shared_by_gemms_and_other_readers():
    body = """a = MatMul(x, w)  b = Gemm<transB = 1>(x, w)  c = Gemm<alpha = 2.0>(x, w)
              n = Neg(x)  d = MatMul(n, w)  e = Gather(w, rows)"""
    outputs = ", ".join(f"float[] {name}" for name in "abcde")
    model = make_model(body, "float[N, K] x, int64[R] rows", outputs, w=weights(INPUTS, INPUTS))
    check(model, "MatMul", "MatMul", "Gemm", "Gemm", x=normal(7, INPUTS), rows=np.array([3, 0]))


@pytest.mark.parametrize("condition", [True, False])
def test_gemms_in_subgraphs(condition):
    body = """p = MatMul(x, w)
              y = If(c) <then_branch = a () => (float[N, M] r) { r = MatMul(p, u) },
                         else_branch = b () => (float[N, M] r) { s = MatMul(p, v) r = Relu(s) }>"""
    square = {name: weights(OUTPUTS, OUTPUTS, seed) for seed, name in enumerate("uv")}
    model = make_model(body, "float[N, K] x, bool c", w=weights(), **square)
    check(model, "MatMul", "MatMul", "MatMul Relu", x=normal(7, INPUTS), c=np.array(condition))


def test_external_weights_are_let_go(tmp_path):
    body = "p = MatMul(x, w) y = Gemm<transB = 1>(p, v)"
    model = make_model(body, w=weights(), v=weights(INPUTS, OUTPUTS, seed=1))
    path = tmp_path / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    check(path, "MatMul", "Gemm")

    session = open_session(path)
    x = {"x": normal(7, INPUTS)}
    (before,) = session.run(None, x)
    with (tmp_path / "weights.bin").open("r+b") as file:  # A mapping would see this.
        file.write(bytes(2 * 4 * INPUTS * OUTPUTS))
    np.testing.assert_array_equal(session.run(None, x)[0], before)
    assert claims(session) == ["Gemm", "MatMul"]


def test_a_model_in_bytes_reads_weights_from_the_folder_that_it_names(tmp_path, monkeypatch):
    for seed, folder in enumerate([tmp_path / "decoy", tmp_path / "named"]):
        folder.mkdir()
        model = make_model("y = MatMul(x, w)", w=weights(seed=seed))
        onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    monkeypatch.chdir(tmp_path / "decoy")
    options = amx.session_options()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(folder))
    x = {"x": normal(7, INPUTS)}
    (actual,) = open_session(model, options).run(None, x)
    np.testing.assert_array_equal(actual, open_session(folder / "model.onnx").run(None, x)[0])


def test_an_input_of_the_wrong_width_is_refused():
    session = open_session(make_model("y = MatMul(x, w)", w=weights()))
    with pytest.raises(Exception, match=f"last dimension of its input must be {INPUTS}"):
        session.run(None, {"x": normal(7, INPUTS + 1)})


def test_a_nan_spoils_its_own_row_only():
    session = open_session(make_model("p = MatMul(x, w) y = Relu(p)", w=weights()))
    x = normal(7, INPUTS)
    (clean,) = session.run(None, {"x": x})
    x[3, 5] = np.nan
    (spoilt,) = session.run(None, {"x": x})
    assert np.isnan(spoilt[3]).all()
    np.testing.assert_array_equal(np.delete(spoilt, 3, 0), np.delete(clean, 3, 0))
