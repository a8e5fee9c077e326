"""Packing to int4: the layout that docs/operators.md gives, and how much the rounding loses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxruntime_ep_amx import _native
from tests.operators.nodes import pack
from tests.support.reference import relative_error

# What the best 16 evenly spaced levels lose of a normal variable. Groups must do better.
ONE_GRID_ERROR = 0.01154**0.5


def read_as_documented(packed):
    """The weights after the rotation, as [columns, padded inputs], and the input scales."""
    _, version, weight_format, _, outputs, inputs = packed[:24].view("<u4").tolist()
    assert (version, weight_format) == (2, 2)
    panels, steps = -(-outputs // 32), -(-inputs // 64)
    column_scales, input_scales, tiles = np.split(
        packed[64:], np.cumsum([4 * 32 * panels, 4 * 64 * steps])
    )
    tiles = tiles.reshape(panels, steps, 17, 16, 4).astype(int)
    # Both become [panel, tile, column, step, group, input].
    groups = tiles[:, :, 0].reshape(panels, steps, 16, 2, 2, 1).transpose(0, 4, 2, 1, 3, 5)
    both = tiles[:, :, 1:].transpose(0, 3, 1, 2, 4).reshape(panels, 16, steps, 2, 32)
    codes = np.stack([both & 15, both >> 4], 1)
    stored = (codes - 8) * (groups & 15) + ((groups >> 4) - 7) * 4
    assert stored.min() >= -128 and stored.max() <= 127
    weights = stored.reshape(32 * panels, -1) * column_scales.view("<f4")[:, None]
    return weights[:outputs], input_scales.view("<f4")[:inputs]


def test_the_layout_is_the_documented_one():
    """The rotation is found from int8, whose tiles are plain, so only int4's own part is read."""
    identity = pack(np.eye(192, dtype=np.float32), "int8")
    scales, tiles = identity[64 : 64 + 4 * 192].view("<f4"), identity[64 + 8 * 192 :].view("i1")
    rotation = tiles.reshape(6, 3, 2, 16, 16, 4).transpose(0, 2, 4, 1, 3, 5).reshape(192, 192)
    w = np.random.default_rng(0).standard_normal((45, 150), np.float32)
    packed = pack(w, "int4")
    rotated, input_scales = read_as_documented(packed)
    read = (rotated @ (rotation * scales[:, None]).T)[:, :150] * input_scales
    assert relative_error(read, _native.unpack_weights(packed)) < 0.01


@pytest.mark.parametrize("inputs", [64, 576, 1000])
@pytest.mark.parametrize("kind", ["normal", "heavy tails", "sparse", "constant", "huge columns"])
def test_any_weights_lose_less_than_normal_ones_on_one_grid(kind, inputs):
    rng, shape = np.random.default_rng(0), (70, inputs)
    sizes = np.where((np.arange(inputs) % 50 == 3) & (kind == "huge columns"), 8192, 1)
    w = {
        "heavy tails": rng.standard_t(2, shape),
        "sparse": rng.standard_normal(shape) * (rng.random(shape) < 0.2),
        "constant": np.ones(shape),
    }.get(kind, rng.standard_normal(shape))
    packed = pack(np.float32(w * sizes), "int4")
    read_as_documented(packed)
    assert relative_error(_native.unpack_weights(packed) / sizes, w) < ONE_GRID_ERROR


def test_rows_and_columns_of_zeros_stay_zeros():
    w = np.random.default_rng(0).standard_normal((40, 100), np.float32)
    w[7] = w[:, 9] = 0
    kept = _native.unpack_weights(pack(w, "int4"))
    assert_allclose([*kept[7], *kept[:, 9]], 0, atol=1e-30)
