"""Each operator refuses what does not fit, names the cause, and works afterwards."""

import functools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal

from onnxruntime_ep_amx import _native
from tests.operators.nodes import (
    REFUSALS,
    open_node,
    pack,
    plan_for,
    run_node,
    seeded,
    with_element,
)

LAYOUT = {"heads": 4, "kv_heads": 2, "head_dim": 6}
HEADER = ["magic", "version", "format", "gated", "outputs", "inputs"]


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@functools.cache
def valid(op_type):
    """Inputs, with every optional one, and attributes."""
    x, gain, picked = floats(5, 20), floats(20), np.int64([4, 0])
    ids = np.arange(12).reshape(3, 4)
    qkv = {
        "x": x,
        "gain": gain,
        "weights": pack(floats(48, 20)),
        "rotary": floats(5, 6),
        "bias": floats(48),
    }
    mlp = {"gate_up": pack(floats(66, 20), gated=True), "down": pack(floats(20, 33))}
    plan = plan_for([range(5)], [[1] * 5])[2]
    return {
        "PackTokens": (
            {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": ids},
            {"vocab_size": 50, "max_length": 4, "pooling": "last_not_pad", "pad_id": 0},
        ),
        "Embedding": ({"tokens": picked, "weights": pack(floats(7, 20))}, {}),
        "RotaryTable": ({"positions": np.arange(5), "frequencies": floats(3)}, {}),
        "QkvProjection": (
            dict(**qkv, q_gain=floats(6), k_gain=floats(6), query_rows=picked),
            dict(epsilon=1e-6, **LAYOUT),
        ),
        "Attention": (
            {"q": floats(2, 24), "kv": floats(5, 24), "plan": plan, "query_rows": picked},
            dict(scale=0.5, window=3, **LAYOUT),
        ),
        "ShortConvolution": (
            {"x": floats(5, 21), "plan": plan, "taps": floats(3, 7)},
            {"kernel_size": 3, "channels": 7},
        ),
        "GatedDeltaRule": (
            {"x": floats(5, 30), "plan": plan, "taps": floats(4, 16), "gain": floats(5)}
            | {"rates": floats(2) ** 2, "step_bias": floats(2)},
            {"kernel_size": 4, "key_heads": 1, "value_heads": 2, "key_dim": 3, "value_dim": 5}
            | {"epsilon": 1e-6},
        ),
        "Linear": (
            {"x": x, "weights": pack(floats(7, 20)), "bias": floats(7), "residual": floats(5, 7)},
            {},
        ),
        "GatedMlp": (dict(x=x, gain=gain, **mlp), {"epsilon": 1e-6}),
        "Mlp": (
            {"x": x, "up": mlp["gate_up"], "down": mlp["down"], "gain": gain, "residual": x}
            | {"up_bias": floats(66), "down_bias": floats(20)},
            {"activation": "gelu", "epsilon": 1e-6},
        ),
        "LayerNorm": ({"x": x, "gain": gain, "bias": gain}, {"epsilon": 1e-6}),
        "SparseHead": (
            {"x": x, "rows": np.int64([[0, -1], [2, 4]])}
            | {"weights": pack(floats(7, 20)), "bias": floats(7)},
            {"pooling": "max", "logarithms": 1},
        ),
        "SumTokens": ({"x": x, "rows": np.int64([[0, -1], [2, 4]]), "weights": floats(2, 2)}, {}),
        "RmsNorm": ({"x": x, "gain": gain}, {"epsilon": 1e-6}),
        "Head": ({"x": x, "weights": floats(3, 20), "bias": floats(3)}, {}),
        "UnpackTokens": ({"x": x, "rows": np.int64([[0, 1, -1], [2, 3, 4]])}, {}),
    }[op_type]


def assert_refused(op_type, cause, **changes):
    inputs, attributes = valid(op_type)
    run = open_node(op_type, inputs, **attributes)
    expected = run()
    with pytest.raises(REFUSALS, match=f"{op_type}: .*{cause}"):
        run(**changes)
    assert_equal(run(), expected)


def with_header(packed, field, value):
    return with_element(packed.view(np.uint32), HEADER.index(field), value).view(np.uint8)


# Each operator, and the (input, axis) whose size nothing else depends on.
FREE_AXES = {
    "PackTokens": [],
    "Embedding": [("tokens", 0)],
    "RotaryTable": [("positions", 0), ("frequencies", 0)],
    "QkvProjection": [("query_rows", 0)],
    "Attention": [],
    "ShortConvolution": [],
    "GatedDeltaRule": [],
    "Linear": [],
    "GatedMlp": [("x", 0)],
    "Mlp": [],
    "LayerNorm": [("x", 0)],
    "SparseHead": [("rows", 0), ("rows", 1)],
    "SumTokens": [("x", 1)],
    "RmsNorm": [("x", 0)],
    "Head": [("x", 0)],
    "UnpackTokens": [("x", 1), ("rows", 0), ("rows", 1)],
}


@pytest.mark.parametrize("op_type", FREE_AXES)
def test_every_input_with_another_rank(op_type):
    for name, array in valid(op_type)[0].items():
        for changed in (array[None], array[0, ...]):
            assert_refused(op_type, f"{name} has the shape", **{name: changed})


@pytest.mark.parametrize("op_type", FREE_AXES)
def test_every_axis_shortened_or_emptied(op_type):
    for name, array in valid(op_type)[0].items():
        for axis, size in enumerate(array.shape):
            if (name, axis) not in FREE_AXES[op_type]:
                for kept in (size - 1, 0):
                    cause = "(has the shape|is empty|bytes|rows holds|not one for)"
                    assert_refused(op_type, cause, **{name: array.take(range(kept), axis)})


@pytest.mark.parametrize("op_type", ["Linear", "GatedMlp", "Mlp", "RmsNorm", "Head"])
def test_no_tokens_give_no_rows(isa, op_type):
    inputs, attributes = valid(op_type)
    emptied = {name: inputs[name][:0] for name in ("x", "residual") if name in inputs}
    assert len(run_node(op_type, inputs | emptied, **attributes)) == 0


@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (2, 3)])
def test_a_text_without_tokens_is_an_empty_sparse_vector(isa, shape):
    inputs, attributes = valid("SparseHead")
    emptied = {"x": inputs["x"][:0], "rows": np.full(shape, -1)}
    y = run_node("SparseHead", inputs | emptied, **attributes)
    assert_array_equal(y, np.zeros((shape[0], 7), "f"), strict=True)


@pytest.mark.parametrize("tokens", [5, 0])
def test_no_query_rows_give_no_queries(isa, tokens):
    inputs, attributes = valid("QkvProjection")
    all_kv = run_node("QkvProjection", inputs, **attributes)[1]
    cut = {name: inputs[name][:tokens] for name in ("x", "rotary")} | {"query_rows": np.int64([])}
    q, kv = run_node("QkvProjection", inputs | cut, **attributes)
    assert q.shape == (0, 24)
    assert_array_equal(kv, all_kv[:tokens])
    plan = plan_for([range(5)], [np.arange(5) < tokens])[2]
    inputs = {"q": q, "kv": kv, "plan": plan, "query_rows": np.int64([])}
    assert run_node("Attention", inputs, **valid("Attention")[1]).shape == (0, 24)


@pytest.mark.parametrize("marks", [[2, 0], [0, 1]])
def test_a_mark_is_a_one_at_an_attended_token(marks):
    inputs = {"input_ids": [[3, 4]], "attention_mask": [[1, 0]], "logits_mask": [marks]}
    inputs = {name: np.int64(rows) for name, rows in inputs.items()}
    with pytest.raises(REFUSALS, match="must be 0, or 1 at an attended token"):
        run_node("PackTokens", inputs, vocab_size=5, max_length=2, pooling="marked")


@pytest.mark.parametrize(
    ("op_type", "name", "index", "value", "cause"),
    [
        ("PackTokens", "input_ids", (1, 2), 50, "input_ids[1, 2] is 50, outside the vocabulary"),
        ("PackTokens", "input_ids", (0, 0), -1, "input_ids[0, 0] is -1, outside the vocabulary"),
        ("PackTokens", "input_ids", (2, 3), 2**32, "is 4294967296, outside the vocabulary"),
        ("PackTokens", "attention_mask", (1, 0), 2, "attention_mask[1, 0] is 2"),
        ("PackTokens", "attention_mask", (1, 0), -1, "attention_mask[1, 0] is -1"),
        ("PackTokens", "position_ids", (0, 1), -1, "position_ids[0, 1] is -1"),
        ("PackTokens", "position_ids", (0, 1), 2**63 - 1, "position_ids[0, 1] is 9223"),
        ("Embedding", "tokens", 0, 7, "tokens holds 7"),
        ("Embedding", "tokens", 1, -1, "tokens holds -1"),
        ("QkvProjection", "query_rows", 0, 5, "query_rows holds 5"),
        ("Attention", "query_rows", 1, -1, "query_rows holds -1"),
        # The last token's parent, and then its column.
        ("Attention", "plan", -6, 4, "the plan is damaged"),
        ("Attention", "plan", -6, -2, "the plan is damaged"),
        ("Attention", "plan", -1, 3, "the plan is damaged"),
        ("Attention", "plan", -1, 2**24, "the plan is damaged"),
        ("SparseHead", "rows", (1, 1), 5, "rows holds 5"),
        ("SparseHead", "rows", (0, 1), -2, "rows holds -2"),
        ("UnpackTokens", "rows", (0, 0), 5, "rows holds 5"),
        ("UnpackTokens", "rows", (0, 0), -2, "rows holds -2"),
    ],
)
def test_a_value_out_of_range(op_type, name, index, value, cause):
    changed = with_element(valid(op_type)[0][name], index, value)
    assert_refused(op_type, re.escape(cause), **{name: changed})


@seeded(150)
@given(st.data(), st.integers(-2, 8) | st.sampled_from([-(2**31), 2**31 - 1]))
def test_any_plan_is_refused_or_followed(data, value):
    inputs, attributes = valid("Attention")
    index = data.draw(st.integers(0, len(inputs["plan"]) - 1))
    run = open_node("Attention", inputs, **attributes)
    expected = run()
    try:
        assert np.isfinite(run(plan=with_element(inputs["plan"], index, value))).all()
    except REFUSALS as error:
        assert "the plan" in str(error)
    assert_array_equal(run(), expected)


@pytest.mark.parametrize("op_type", ["ShortConvolution", "GatedDeltaRule"])
def test_any_plan_of_a_recurrence_is_refused_or_followed(op_type):
    inputs, attributes = valid(op_type)
    plan = plan_for([range(5)], [[0, 1, 1, 0, 1]], shows_padding=1)[2]
    run = open_node(op_type, inputs | {"plan": plan}, **attributes)
    for index in range(len(plan)):
        for value in (*range(-2, 8), -(2**31), 2**24 - 1, 2**31 - 1):
            try:
                assert np.isfinite(run(plan=with_element(plan, index, value))).all()
            except REFUSALS as error:
                assert "the plan" in str(error)
    assert_refused(op_type, "not causal", plan=plan_for([range(5)], [[1] * 5], causal=0)[2])


def attention_with_padding(**attributes):
    plan = plan_for([range(5)], [[0, 1, 1, 0, 1]], shows_padding=1)[2]
    inputs, usual = valid("Attention")
    inputs = inputs | {"q": floats(5, 24), "plan": plan, "query_rows": None}
    return plan, open_node("Attention", inputs, **usual | attributes)


@pytest.mark.parametrize("keyless", ["mean", "softmax"])
def test_any_plan_with_padding_is_refused_or_followed(keyless):
    plan, run = attention_with_padding(padding_sees_keys=1, keyless=keyless)
    assert np.isfinite(run()).all()
    for index in range(len(plan)):
        for value in (*range(-2, 8), -(2**31), 2**31 - 1):
            try:
                assert np.isfinite(run(plan=with_element(plan, index, value))).all()
            except REFUSALS as error:
                assert "the plan" in str(error)


@pytest.mark.parametrize("attributes", [{"keyless": "mean"}, {"padding_sees_keys": 1}])
def test_padding_whose_rule_is_not_known(attributes):
    with pytest.raises(REFUSALS, match="what its mask does there is not known"):
        attention_with_padding(**attributes)[1]()


def test_padding_that_is_computed_is_checked():
    with pytest.raises(REFUSALS, match=r"input_ids\[0, 1\] is 1000, outside the vocabulary"):
        plan_for([[1, 1000]], [[1, 0]], shows_padding=1)
    ids = np.zeros((1, _native.MAX_RUN_TOKENS + 1))
    mask = np.eye(*ids.shape)
    assert len(plan_for(ids, mask, shows_padding=1, pad_id=0)[0]) == 2
    with pytest.raises(REFUSALS, match="the limit for one run"):
        plan_for(ids, mask, shows_padding=1)


@pytest.mark.parametrize(
    ("op_type", "name"),
    [
        ("Linear", "weights"),
        ("SparseHead", "weights"),
        ("QkvProjection", "weights"),
        ("GatedMlp", "gate_up"),
        ("GatedMlp", "down"),
    ],
)
def test_damaged_weights(op_type, name):
    packed = valid(op_type)[0][name]
    was_gated = packed.view(np.uint32)[HEADER.index("gated")]
    for cause, damaged in [
        ("cut short", packed[:63]),
        (f"take {len(packed)} bytes, but there are {len(packed) - 64}", packed[:-64]),
        (f"take {len(packed)} bytes, but there are {2 * len(packed)}", np.tile(packed, 2)),
        ("not packed", np.zeros_like(packed)),
        ("format version 3.*upgrade", with_header(packed, "version", 3)),
        ("damaged header", with_header(packed, "version", 0)),
        ("(bytes|gated)", with_header(packed, "format", 2)),
        ("damaged header", with_header(packed, "format", 3)),
        ("(gated|bytes)", with_header(packed, "gated", 1 - was_gated)),
        ("0 outputs", with_header(packed, "outputs", 0)),
        ("4294967295 outputs", with_header(packed, "outputs", 2**32 - 1)),
        ("4294967295 inputs", with_header(packed, "inputs", 2**32 - 1)),
    ]:
        assert_refused(op_type, cause, **{name: damaged})


def test_weights_that_disagree():
    assert_refused("GatedMlp", "but down takes 32 to 20", down=pack(floats(20, 32)))
    assert_refused("GatedMlp", "different formats", down=pack(floats(20, 33), "int8"))
    assert_refused("GatedMlp", "must be packed as gated", gate_up=pack(floats(66, 20)))
    assert_refused(
        "QkvProjection", "48 outputs, but the weights have 47", weights=pack(floats(47, 20))
    )


@pytest.mark.parametrize(
    ("op_type", "changes", "cause"),
    [
        ("QkvProjection", {"heads": 6}, "call for 60 outputs, but the weights have 48"),
        ("QkvProjection", {"heads": 3}, "must be a multiple of kv_heads"),
        ("QkvProjection", {"kv_heads": 0}, "attribute kv_heads is 0"),
        ("QkvProjection", {"head_dim": 3}, "head_dim is 3, and must be even"),
        ("QkvProjection", {"head_dim": 2**63 - 2}, "attribute head_dim is 9223"),
        ("QkvProjection", {"heads": None}, "attribute heads is missing"),
        ("Attention", {"heads": -4}, "attribute heads is -4"),
        ("Attention", {"heads": 4.0}, "attribute heads is missing, or of another type"),
        ("Attention", dict.fromkeys(LAYOUT, 2**30), "kv has the shape"),
        ("Attention", {"scale": np.inf}, "attribute scale is inf"),
        ("ShortConvolution", {"kernel_size": 9}, "kernel_size is 9, outside 1 to 8"),
        ("GatedDeltaRule", {"key_heads": 3}, "must be a multiple of key_heads"),
        ("GatedDeltaRule", {"value_dim": 2**30}, "attribute value_dim is 1073741824"),
        ("GatedMlp", {"epsilon": np.nan}, "attribute epsilon is nan"),
        ("RmsNorm", {"epsilon": -1.0}, "attribute epsilon is -1"),
        (
            "PackTokens",
            {"pooling": "mean"},
            "must be first, last, last_not_pad, marked or none",
        ),
        ("PackTokens", {"pooling": "marked"}, "logits_mask and the pooling 'marked' need"),
        ("PackTokens", {"pad_id": None}, "attribute pad_id is missing"),
        ("PackTokens", {"max_length": 3}, "row 0 has 4 tokens, and the model's limit is 3"),
        ("PackTokens", {"prefix": [50]}, "the prefix holds 50"),
        ("PackTokens", {"prefix": [1] * 5}, "the prefix is longer than max_length"),
        ("PackTokens", {"prefix": [1], "pooling": "none"}, "a prefix needs pooling"),
    ],
)
def test_a_bad_attribute(op_type, changes, cause):
    inputs, attributes = valid(op_type)
    with pytest.raises(REFUSALS, match=f"{op_type}: .*{cause}"):
        run_node(op_type, inputs, **attributes | changes)


def test_an_unknown_back_end(monkeypatch):
    inputs, _ = valid("Linear")
    monkeypatch.setenv("ORT_AMX_ISA", "sse9")
    *others, last = (name for name, _ in _native.isa_report())
    message = f"ORT_AMX_ISA must be {', '.join(others)} or {last}, not 'sse9'"
    with pytest.raises(REFUSALS, match=message):
        run_node("Linear", inputs)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"buckets": np.int64([0, 3, 1])}, "buckets holds 3, and there are 3 rows"),
        ({"buckets": np.int64([0, 1])}, "one for each distance from -R to R"),
        ({"buckets": None}, "bucket_bias needs buckets"),
        ({"bucket_bias": None, "bucket_keys": None}, "no table"),
        ({"bucket_keys": floats(2, 24)}, "buckets holds 2, and there are 2 rows"),
        ({"bucket_keys": floats(3, 23)}, "bucket_keys has the shape"),
        ({"kv_heads": 2, "kv": floats(5, 24)}, "as many kv_heads as heads"),
    ],
)
def test_relative_positions_that_do_not_fit(changes, cause):
    inputs, attributes = valid("Attention")
    given = inputs | {"kv": floats(5, 48), "kv_heads": 4, "buckets": np.int64([0, 2, 1])}
    given |= {"bucket_bias": floats(3, 4), "bucket_keys": floats(3, 24)} | changes
    attributes = attributes | {"kv_heads": given.pop("kv_heads")}
    with pytest.raises(REFUSALS, match=cause):
        run_node("Attention", given, **attributes)


@pytest.mark.parametrize(
    ("op_type", "changes", "cause"),
    [
        ("PackTokens", {"causal": 2}, "must be 0 or 1"),
        ("PackTokens", {"causal": 0, "share": 1}, "only under a causal mask"),
        ("PackTokens", {"causal": 0, "prefix": [1]}, "a prefix needs rows that share"),
        ("PackTokens", {"more_outputs": ["cells"]}, "cells needs share = 0"),
        ("Attention", {"window": 0}, "window is 0"),
        ("SparseHead", {"pooling": "mean"}, "must be max or sum"),
        ("SparseHead", {"logarithms": 0}, "logarithms is 0"),
        ("SparseHead", {"logarithms": 3}, "must be 1 or 2"),
        ("SparseHead", {"logarithms": None}, "logarithms is missing"),
        ("Mlp", {"activation": "mish"}, "not 'mish'"),
        ("Mlp", {"epsilon": None}, "gain needs the attribute epsilon"),
    ],
)
def test_attributes_that_contradict_each_other(op_type, changes, cause):
    inputs, attributes = valid(op_type)
    with pytest.raises(REFUSALS, match=cause):
        run_node(op_type, inputs, **attributes | changes)


def test_a_graph_of_a_later_version_is_refused():
    x = np.arange(6).reshape(2, 3)
    assert_array_equal(run_node("CheckVersion", {"x": x}, version=_native.GRAPH_VERSION), x)
    with pytest.raises(REFUSALS, match="upgrade onnxruntime-ep-amx"):
        run_node("CheckVersion", {"x": x}, version=_native.GRAPH_VERSION + 1)
