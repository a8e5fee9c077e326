"""A quantized graph's integers are packed, and multiplied, as they are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxruntime_ep_amx import _native
from tests.operators.nodes import run_node


def quantized(rows, inputs):
    """Codes of up to 8 bits and a sign. A few columns are far larger than the rest."""
    random = np.random.default_rng(0)
    codes = random.integers(-3, 4, (rows, inputs))
    codes[:, ::97] = random.integers(-255, 256, codes[:, ::97].shape)
    codes[1], codes[2] = 255, 0
    return codes.astype(np.float32), random.standard_normal(rows, np.float32)


@pytest.mark.parametrize("gated", [False, True])
def test_they_are_stored_exactly(gated):
    codes, scales = quantized(38, 16_001)
    packed = _native.pack_weights(codes, "bf16", gated, scales)
    assert_array_equal(_native.unpack_weights(packed), codes * scales[:, None])


@pytest.mark.parametrize("rows", [1, 70])
def test_every_back_end_multiplies_by_them(isa, rows):
    codes, scales = quantized(45, 16_001)
    x = np.eye(rows, 16_001, dtype=np.float32)
    packed = _native.pack_weights(codes, "bf16", scales=scales)
    assert_allclose(run_node("Linear", {"x": x, "weights": packed}), codes.T[:rows] * scales, 1e-6)


def test_a_row_past_the_limit_of_norms_does_not_overflow(isa):
    codes, scales = np.full((3, 65_536), 254, np.float32), np.ones(3, np.float32)
    packed = _native.pack_weights(codes, "bf16", scales=scales)
    product = run_node("Linear", {"x": np.ones_like(codes), "weights": packed})
    assert_allclose(product, 254 * 65_536, 0.01)


@pytest.mark.parametrize(
    ("weights", "scales", "cause"),
    [("int8", [1, 1], "only bf16"), ("bf16", [1], "one scale"), ("bf16", [1, np.inf], "row 1")],
)
def test_bad_input_is_refused(weights, scales, cause):
    with pytest.raises(ValueError, match=cause):
        _native.pack_weights(np.ones((2, 5), np.float32), weights, scales=np.float32(scales))
