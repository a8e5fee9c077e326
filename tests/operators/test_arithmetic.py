"""Each operator on each back end against numpy in float64, on shapes that fit no tile."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from onnxruntime_ep_amx import _native
from tests.operators.nodes import pack, plan_for, run_node, seeded

# What rounding both operands does to a product of about 1: tests/native/kernel_check.cc derives it.
NOISE = {"fp32": 5e-7, "int16": 1.5e-4, "bf16": 0.0024, "int8": 0.01}
NOISE["int4"] = NOISE["int8"]  # Against the weights that it has kept.
EPSILON = 0.25  # Large enough to show in the results.
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clip(min=0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}

activations = st.sampled_from(list(ACTIVATIONS))
each_format = pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
generators = st.integers(0, 2**32).map(np.random.default_rng)


def sizes(most):
    edges = [n for n in range(15, most + 1) if n % 16 in (15, 0, 1)]
    return st.integers(1, most) | st.sampled_from(edges)


@st.composite
def head_layouts(draw):
    kv_heads, group = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    return {"heads": kv_heads * group, "kv_heads": kv_heads, "head_dim": 2 * draw(sizes(66))}


def uniform(rng, *shape):
    """Of unit deviation."""
    return rng.uniform(-(3**0.5), 3**0.5, shape).astype(np.float32)


def matrix(rng, outputs, inputs):
    return uniform(rng, outputs, inputs) / inputs**0.5


def kept(w, weights, gated=False):
    """What packing leaves of int4 weights, whose own error would hide a kernel's."""
    return _native.unpack_weights(pack(w, weights, gated)) if weights == "int4" else w


def perhaps(rng, array):
    return array if rng.random() < 0.5 else None


def plus(x, term):
    return x if term is None else x + term


def normalised(x, gain):
    x = np.float64(x)
    return x if gain is None else x / np.sqrt(np.mean(x * x, -1, keepdims=True) + EPSILON) * gain


def assert_close(actual, expected, noise):
    """No element is off by six deviations, in proportion to its row's largest."""
    peaks = np.abs(expected).max(-1, keepdims=True).clip(min=1)
    assert_allclose(actual / peaks, expected / peaks, rtol=0, atol=6 * noise, strict=True)


@each_format
@seeded(25)
@given(generators, sizes(100), sizes(300), sizes(200), activations)
def test_linear(isa, weights, rng, tokens, inputs, outputs, activation):
    x, w = uniform(rng, tokens, inputs), matrix(rng, outputs, inputs)
    bias = perhaps(rng, uniform(rng, outputs))
    residual = perhaps(rng, uniform(rng, tokens, outputs))
    y = run_node(
        "Linear",
        {"x": x, "weights": pack(w, weights), "bias": bias, "residual": residual},
        activation=activation,
    )
    product = np.float64(x) @ kept(w, weights).T
    assert_close(y, plus(ACTIVATIONS[activation](plus(product, bias)), residual), NOISE[weights])


@each_format
@pytest.mark.parametrize("exponent", [-60, 60])
def test_linear_at_any_magnitude(isa, weights, exponent):
    rng = np.random.default_rng(0)
    x, w, scale = uniform(rng, 37, 70), matrix(rng, 45, 70), 2.0**exponent
    x[5] = w[7] = w[:, 9] = 0
    expected = np.float64(x) @ kept(w, weights).T
    for scaled_x, scaled_w in ((x * scale, w), (x, w * scale)):
        y = run_node("Linear", {"x": scaled_x, "weights": pack(scaled_w, weights)})
        assert_close(y / scale, expected, NOISE[weights])


@each_format
# The low bits of the NaNs are the largest int16, and what rounding to bf16 would carry out of.
@pytest.mark.parametrize(
    "poison", [np.nan, np.inf, -np.inf, *np.uint32([0x7FC07FFF, 0x7FFFFFFF]).view("f4")]
)
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(isa, weights, poison):
    rng = np.random.default_rng(0)
    x, packed = uniform(rng, 2 * 150, 150), pack(matrix(rng, 19, 150), weights)
    clean = run_node("Linear", {"x": x, "weights": packed})
    np.fill_diagonal(x[::2], poison)
    y = run_node("Linear", {"x": x, "weights": packed})
    assert not np.isfinite(y[::2]).any()
    assert_array_equal(y[1::2], clean[1::2])


@each_format
@seeded(25)
@given(generators, sizes(70), sizes(150), sizes(200))
def test_gated_mlp(isa, weights, rng, tokens, width, hidden):
    x, gain = uniform(rng, tokens, width), uniform(rng, width)
    gate_up, down = matrix(rng, 2 * hidden, width), matrix(rng, width, hidden)
    packed = {"gate_up": pack(gate_up, weights, gated=True), "down": pack(down, weights)}
    y = run_node("GatedMlp", dict(x=x, gain=gain, **packed), epsilon=EPSILON)
    gate_up, down = kept(gate_up, weights, gated=True), kept(down, weights)
    gate, up = np.split(normalised(x, gain) @ gate_up.T, 2, axis=1)
    assert_close(y, x + (gate / (1 + np.exp(-gate)) * up) @ down.T, 3**0.5 * NOISE[weights])


@each_format
@seeded(25)
@given(generators, sizes(70), sizes(150), sizes(200), sizes(150), st.booleans(), activations)
def test_mlp(isa, weights, rng, tokens, width, hidden, outputs, gated, activation):
    x, gain = uniform(rng, tokens, width), perhaps(rng, uniform(rng, width))
    up, down = matrix(rng, (1 + gated) * hidden, width), matrix(rng, outputs, hidden)
    up_bias, down_bias = (perhaps(rng, uniform(rng, n) / 2) for n in (len(up), outputs))
    residual = perhaps(rng, uniform(rng, tokens, outputs))
    inputs = {"x": x, "up": pack(up, weights, gated), "down": pack(down, weights), "gain": gain}
    inputs |= {"up_bias": up_bias, "down_bias": down_bias, "residual": residual}
    y = run_node("Mlp", inputs, activation=activation, epsilon=EPSILON)
    up, down = kept(up, weights, gated), kept(down, weights)
    first = plus(normalised(x, gain) @ up.T, up_bias)
    middle = ACTIVATIONS[activation](first[:, :hidden]) * (first[:, hidden:] if gated else 1)
    assert_close(y, plus(plus(middle @ down.T, down_bias), residual), 3**0.5 * NOISE[weights])


@each_format
def test_rows_that_are_nearly_dead_do_not_steer_the_balance(isa, weights):
    rng = np.random.default_rng(0)
    x, w = uniform(rng, 37, 150), matrix(rng, 200, 150)
    x[:, 3] *= 8192
    w[:, 3] /= 8192
    w[::20] = 1e-7 * uniform(rng, 10, 150)
    y = run_node("Linear", {"x": x, "weights": pack(w, weights)})
    assert_close(y, np.float64(x) @ kept(w, weights).T, NOISE[weights])


@each_format
@seeded(25)
@given(generators, sizes(70), sizes(150), head_layouts())
def test_qkv_projection(isa, weights, rng, tokens, width, layout):
    heads, kv_heads, size = layout.values()
    x, gain = uniform(rng, tokens, width), perhaps(rng, uniform(rng, width))
    w = matrix(rng, (heads + 2 * kv_heads) * size, width)
    turns = np.exp(1j * rng.uniform(0, 7, (tokens, 1, size // 2)))
    rotary = np.float32(np.concatenate([turns.real, turns.imag], -1)[:, 0])
    if rng.random() < 0.3:
        turns, rotary = 1, None
    bias, q_gain, k_gain = (perhaps(rng, uniform(rng, n)) for n in (len(w), size, size))
    picked = perhaps(rng, rng.integers(0, tokens, rng.integers(1, 40)))
    inputs = {"x": x, "gain": gain, "weights": pack(w, weights), "rotary": rotary, "bias": bias}
    inputs |= {"q_gain": q_gain, "k_gain": k_gain, "query_rows": picked}
    actual_q, actual_kv = run_node("QkvProjection", inputs, epsilon=EPSILON, **layout)

    def turned(vectors):
        pairs = (vectors[..., : size // 2] + 1j * vectors[..., size // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    projected = plus(normalised(x, gain) @ kept(w, weights).T, bias).reshape(tokens, -1, size)
    q, k, v = np.split(projected, [heads, heads + kv_heads], axis=1)
    q = turned(normalised(q, q_gain)).reshape(tokens, -1)
    kv = np.concatenate([turned(normalised(k, k_gain)), v], 1).reshape(tokens, -1)
    assert_close(actual_q, q if picked is None else q[picked], NOISE[weights])
    assert_close(actual_kv, kv, NOISE[weights])


@seeded(25)
@given(generators, st.integers(1, 4), sizes(300), head_layouts())
def test_attention(isa, rng, batch, length, layout):
    heads, kv_heads, size = layout.values()
    # Rows share their first ids, and then part.
    forks = rng.integers(0, length + 1, (batch, 1))
    ids = np.where(np.arange(length) < forks, 0, np.arange(1, batch + 1)[:, None])
    mask = np.arange(length) <= rng.integers(length // 2, length, (batch, 1))
    tokens, _, plan, rows = plan_for(ids, mask)
    q, kv = uniform(rng, len(tokens), heads, size), uniform(rng, len(tokens), 2, kv_heads, size)
    scale = 2 / size**0.5  # A few keys then take most of the weight, so a wrong one shows.

    expected = np.empty(q.shape)
    for row in rows:
        path = row[row >= 0]
        keys, values = np.float64(kv[path]).repeat(heads // kv_heads, axis=2).transpose(1, 2, 0, 3)
        terms = np.tril(np.exp(q[path].swapaxes(0, 1) @ keys.mT * scale))
        expected[path] = (terms @ values / terms.sum(-1, keepdims=True)).swapaxes(0, 1)

    picked = perhaps(rng, rng.integers(0, len(tokens), rng.integers(1, 9)))
    q, expected = (q, expected) if picked is None else (q[picked], expected[picked])
    inputs = {
        "q": q.reshape(len(q), -1),
        "kv": kv.reshape(len(kv), -1),
        "plan": plan,
        "query_rows": picked,
    }
    y = run_node("Attention", inputs, scale=scale, **layout)
    assert_close(y, expected.reshape(len(q), -1), 2 * NOISE[_native.isa_types(isa)["attention"]])


@seeded(40)
@given(generators, sizes(450), head_layouts(), st.booleans(), st.none() | sizes(200), st.booleans())
def test_attention_by_distance(isa, rng, length, layout, causal, window, relative):
    """Windows and buckets, causal or not, on rows with padding at both ends and holes."""
    layout = layout | {"heads": layout["kv_heads"]} if relative else layout
    heads, kv_heads, size = layout.values()
    mask = rng.random((3, length)) < [[1], [0.9], [0.4]]
    mask[:, length // 2] = True
    tokens, _, plan, rows = plan_for(mask * [[1], [2], [3]], mask, causal=int(causal))
    q, kv = uniform(rng, len(tokens), heads, size), uniform(rng, len(tokens), 2, kv_heads, size)
    scale, reach = 2 / size**0.5, rng.integers(0, 300)
    buckets = rng.integers(0, 9, 2 * reach + 1)
    shapes = {"bias": (9, heads), "keys": (9, heads, size), "queries": (9, heads, size)}
    used = rng.permutation(list(shapes))[: rng.integers(1, 4) if relative else 0]
    tables = {name: uniform(rng, *shape) / 2 * (name in used) for name, shape in shapes.items()}

    expected = np.empty(q.shape)
    for row in rows:
        (columns,) = np.nonzero(row >= 0)
        path, distance = row[columns], columns - columns[:, None]
        keys, values = np.float64(kv[path]).repeat(heads // kv_heads, axis=2).transpose(1, 2, 0, 3)
        queries, index = np.float64(q[path]).swapaxes(0, 1), np.arange(len(path))
        bucket = buckets[distance.clip(-reach, reach) + reach]
        scores = queries @ keys.mT
        scores += (queries @ tables["keys"].transpose(1, 2, 0))[:, index[:, None], bucket]
        scores += (keys @ tables["queries"].transpose(1, 2, 0))[:, index, bucket]
        terms = np.exp(scores * scale + tables["bias"].T[:, bucket])
        terms *= (abs(distance) < (window or length)) & ((distance <= 0) | (not causal))
        expected[path] = (terms @ values / terms.sum(-1, keepdims=True)).swapaxes(0, 1)

    picked = perhaps(rng, rng.integers(0, len(tokens), rng.integers(1, 9)))
    q, expected = (q, expected) if picked is None else (q[picked], expected[picked])
    inputs = {"q": q.reshape(len(q), -1), "kv": kv.reshape(len(kv), -1), "plan": plan}
    inputs |= {"query_rows": picked, "buckets": buckets if relative else None}
    inputs |= {f"bucket_{name}": tables[name].reshape(9, -1) for name in used}
    y = run_node("Attention", inputs, scale=scale, window=window, **layout)
    assert_close(y, expected.reshape(len(q), -1), 2 * NOISE[_native.isa_types(isa)["attention"]])


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    ("part", "tokens", "factor"),
    [(0, slice(-1), 1e-25), (0, -1, 1e25), (1, slice(None), 1e30), (1, slice(None), 0)],
    ids=["tiny keys", "a huge key", "huge values", "no values"],
)
def test_attention_is_finite_wherever_fp32_is(isa, causal, part, tokens, factor):
    rng = np.random.default_rng(0)
    q, kv = uniform(rng, 100, 16), uniform(rng, 100, 2, 16)
    kv[tokens, part] *= factor
    plan = plan_for([range(100)], [[1] * 100], causal=causal)[2]
    inputs = {"q": q, "kv": kv.reshape(100, -1), "plan": plan}
    y = run_node("Attention", inputs, scale=0.25, heads=1, kv_heads=1, head_dim=16)
    assert np.isfinite(y).all()


@seeded(20)
@given(generators, sizes(70), sizes(300))
def test_layer_norm(isa, rng, tokens, width):
    x, gain = uniform(rng, tokens, width) + 2, uniform(rng, width)
    bias = perhaps(rng, uniform(rng, width))
    y = run_node("LayerNorm", {"x": x, "gain": gain, "bias": bias}, epsilon=EPSILON)
    centred = x - np.float64(x).mean(-1, keepdims=True)
    assert_close(y, plus(normalised(centred, gain), bias), NOISE["fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(70), sizes(20), sizes(20))
def test_sum_tokens(isa, rng, tokens, width, batch, length):
    x, rows = uniform(rng, tokens, width), rng.integers(-1, tokens, (batch, length))
    weights = uniform(rng, batch, length)
    y = run_node("SumTokens", {"x": x, "rows": rows, "weights": weights})
    terms = np.float64(x)[rows] * (weights * (rows >= 0))[..., None]
    assert_close(y, terms.sum(1), NOISE["fp32"])


@pytest.mark.parametrize("pooling", ["max", "sum"])
def test_sparse_head_shows_a_nan_in_its_own_text_alone(isa, pooling):
    rng = np.random.default_rng(0)
    x, w, rows = uniform(rng, 39, 70), matrix(rng, 45, 70), np.arange(39).reshape(3, 13)
    x[17, 3] = np.nan
    inputs = {"x": x, "rows": rows, "weights": pack(w)}
    y = run_node("SparseHead", inputs, pooling=pooling, logarithms=1)
    terms = np.log1p((np.float64(x) @ w.T).clip(min=0))[rows[::2]]
    assert_close(y[::2], getattr(terms, pooling)(1), NOISE["bf16"])
    assert not np.isfinite(y[1]).any()


@seeded(20)
@given(generators, sizes(70), sizes(300))
def test_rms_norm(isa, rng, tokens, width):
    x, gain = uniform(rng, tokens, width), uniform(rng, width)
    y = run_node("RmsNorm", {"x": x, "gain": gain}, epsilon=EPSILON)
    assert_close(y, normalised(x, gain), NOISE["fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(300), sizes(40), activations)
def test_head(isa, rng, tokens, width, labels, activation):
    x, w = uniform(rng, tokens, width), matrix(rng, labels, width)
    bias = perhaps(rng, uniform(rng, labels))
    y = run_node("Head", {"x": x, "weights": w, "bias": bias}, activation=activation)
    assert_close(y, ACTIVATIONS[activation](plus(np.float64(x) @ w.T, bias)), NOISE["fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(70))
def test_rotary_table(rng, tokens, half):
    positions, frequencies = rng.integers(0, 2**24, tokens), np.float32(1e6 ** -rng.random(half))
    angles = np.float64(np.outer(np.float32(positions), frequencies))
    y = run_node("RotaryTable", {"positions": positions, "frequencies": frequencies})
    assert_close(y, np.hstack([np.cos(angles), np.sin(angles)]), NOISE["fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(70), sizes(20), sizes(20))
def test_unpack_tokens(rng, tokens, width, batch, length):
    x, rows = uniform(rng, tokens, width), rng.integers(-1, tokens, (batch, length))
    y = run_node("UnpackTokens", {"x": x, "rows": rows})
    assert_array_equal(y, np.where(rows[..., None] < 0, 0, x[rows]), strict=True)
