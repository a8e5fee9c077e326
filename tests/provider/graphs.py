"""Small standard graphs, run with and without the provider."""

import numpy as np
import onnx
import onnxruntime as ort

import onnxruntime_ep_amx as amx

# Wide enough for the provider, and no multiple of a tile.
INPUTS, OUTPUTS = 259, 277
# Rounding to bf16 errs by 2^-8 at most, and AMX rounds both operands.
TOLERANCE = 2 * 2**-8


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def weights(inputs=INPUTS, outputs=OUTPUTS, seed=0):
    return normal(inputs, outputs, seed=seed) / np.float32(inputs**0.5)


def make_model(body, inputs="float[N, K] x", outputs="float[N, M] y", opset=20, **constants):
    """A model from ONNX's text syntax. Keywords are its initializers; a float is a scalar."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test ({inputs}) => ({outputs}) {{ {body} }}")
    for name, value in constants.items():
        array = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


# Widths of Q, K and V in whole panels, which the provider takes together.
QKV = {"q": 320, "k": 256, "v": 256}


def every_kernel():
    """Q, K and V; a GEMM with an activation; and one with a residual, which shares its weights."""
    body = """p = MatMul(x, wq)  q = Add(p, bq)  k = MatMul(x, wk)  v = MatMul(x, wv)
              s = MatMul(k, w)  a = Add(s, b)  r = Relu(a)  t = MatMul(v, w)  y = Add(r, t)"""
    constants = {f"w{x}": weights(INPUTS, QKV[x], seed) for seed, x in enumerate(QKV)}
    constants |= {"bq": normal(QKV["q"]), "w": weights(QKV["v"]), "b": normal(OUTPUTS)}
    outputs = "float[B, T, Q] q, float[B, T, M] r, float[B, T, M] y"
    return make_model(body, f"float[B, T, {INPUTS}] x", outputs, **constants)


def open_session(model, options=None, log_level=3):
    """With the provider, unless `options` say otherwise."""
    options = options or amx.session_options()
    options.intra_op_num_threads = 2
    options.log_severity_level = log_level
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, enable_fallback=False)


def run_stock(model, inputs):
    return open_session(model, ort.SessionOptions()).run(None, inputs)


def claims(session):
    """For each node that the provider runs, the operators that it stands for."""
    return sorted(
        " ".join(sorted(node.op_type for node in part.get_nodes()))
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name in amx.get_ep_names()
    )


def check(model, *expected, **inputs):
    """The provider claims these groups of operators and no others, and agrees with stock."""
    inputs = inputs or {"x": normal(7, INPUTS)}
    session = open_session(model)
    assert claims(session) == sorted(" ".join(sorted(group.split())) for group in expected)
    for ours, stock in zip(session.run(None, inputs), run_stock(model, inputs), strict=True):
        assert ours.shape == stock.shape
        if expected:
            assert np.linalg.norm(ours - stock) <= TOLERANCE * np.linalg.norm(stock)
        else:
            np.testing.assert_array_equal(ours, stock)
