"""Each operator on each back end against numpy in float64, on shapes that fit no tile."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.operators.nodes import pack, plan_for, run_node, seeded

# What rounding both operands does to a product of about 1: tests/native/kernel_check.cc derives it.
NOISE = {"fp32": 5e-7, "bf16": 0.0024, "int8": 0.01}
EPSILON = 0.25  # Large enough to show in the results.

each_format = pytest.mark.parametrize("weights", ["bf16", "int8"])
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
@given(generators, sizes(100), sizes(300), sizes(200))
def test_linear(isa, weights, rng, tokens, inputs, outputs):
    x, w = uniform(rng, tokens, inputs), matrix(rng, outputs, inputs)
    bias = perhaps(rng, uniform(rng, outputs))
    residual = perhaps(rng, uniform(rng, tokens, outputs))
    y = run_node(
        "Linear", {"x": x, "weights": pack(w, weights), "bias": bias, "residual": residual}
    )
    assert_close(y, plus(plus(np.float64(x) @ w.T, bias), residual), NOISE[weights])


@each_format
@pytest.mark.parametrize("exponent", [-60, 60])
def test_linear_at_any_magnitude(isa, weights, exponent):
    rng = np.random.default_rng(0)
    x, w, scale = uniform(rng, 37, 70), matrix(rng, 45, 70), 2.0**exponent
    x[5] = w[7] = w[:, 9] = 0
    expected = np.float64(x) @ w.T
    for scaled_x, scaled_w in ((x * scale, w), (x, w * scale)):
        y = run_node("Linear", {"x": scaled_x, "weights": pack(scaled_w, weights)})
        assert_close(y / scale, expected, NOISE[weights])


@each_format
# The low bits of the last are the largest int16.
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, np.uint32(0x7FC07FFF).view("f4")])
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
    gate, up = np.split(normalised(x, gain) @ gate_up.T, 2, axis=1)
    assert_close(y, x + (gate / (1 + np.exp(-gate)) * up) @ down.T, 3**0.5 * NOISE[weights])


@each_format
@seeded(25)
@given(generators, sizes(70), sizes(150), head_layouts())
def test_qkv_projection(isa, weights, rng, tokens, width, layout):
    heads, kv_heads, size = layout.values()
    x, gain = uniform(rng, tokens, width), uniform(rng, width)
    w = matrix(rng, (heads + 2 * kv_heads) * size, width)
    turns = np.exp(1j * rng.uniform(0, 7, (tokens, 1, size // 2)))
    rotary = np.float32(np.concatenate([turns.real, turns.imag], -1)[:, 0])
    bias, q_gain, k_gain = (perhaps(rng, uniform(rng, n)) for n in (len(w), size, size))
    picked = perhaps(rng, rng.integers(0, tokens, rng.integers(1, 40)))
    inputs = {"x": x, "gain": gain, "weights": pack(w, weights), "rotary": rotary, "bias": bias}
    inputs |= {"q_gain": q_gain, "k_gain": k_gain, "query_rows": picked}
    actual_q, actual_kv = run_node("QkvProjection", inputs, epsilon=EPSILON, **layout)

    def turned(vectors):
        pairs = (vectors[..., : size // 2] + 1j * vectors[..., size // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    projected = plus(normalised(x, gain) @ w.T, bias).reshape(tokens, -1, size)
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
    assert_close(y, expected.reshape(len(q), -1), 2 * NOISE["bf16" if isa == "amx" else "fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(300))
def test_rms_norm(isa, rng, tokens, width):
    x, gain = uniform(rng, tokens, width), uniform(rng, width)
    y = run_node("RmsNorm", {"x": x, "gain": gain}, epsilon=EPSILON)
    assert_close(y, normalised(x, gain), NOISE["fp32"])


@seeded(20)
@given(generators, sizes(70), sizes(300), sizes(20))
def test_head(isa, rng, tokens, width, labels):
    x, w = uniform(rng, tokens, width), matrix(rng, labels, width)
    bias = perhaps(rng, uniform(rng, labels))
    y = run_node("Head", {"x": x, "weights": w, "bias": bias})
    assert_close(y, plus(np.float64(x) @ w.T, bias), NOISE["fp32"])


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
