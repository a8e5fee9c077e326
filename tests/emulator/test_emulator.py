"""The emulator computes what Intel's manual says, and stops where the hardware would."""

import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnxruntime_ep_amx.running.runtime import available_isas
from tests.emulator.host import counts

pytestmark = pytest.mark.skipif("amx" in available_isas(), reason="the hardware runs instead")

PRELUDE = """
import ctypes, sys
from tests.emulator.tiles import ask_permission, config
unit = ctypes.CDLL(sys.argv[1])
tiles = [ctypes.create_string_buffer(bytes.fromhex(text), 1024) for text in sys.argv[2:5]]
"""
READY = "ask_permission(); unit.configure(config()); "
MULTIPLY = "; unit.multiply_bf16(*tiles)"


@pytest.fixture
def multiply(python, instructions):
    def multiply(function, *tiles):
        code = f"{PRELUDE}{READY}unit.{function}(*tiles); print(tiles[0].raw.hex(), flush=True)"
        process = python("-c", code, instructions, *(tile.tobytes().hex() for tile in tiles))
        assert counts(process) == {"configurations": 1, "loads": 3, "stores": 1, "multiplies": 1}
        return np.frombuffer(bytes.fromhex(process.stdout.split()[0]), tiles[0].dtype).reshape(
            16, 16
        )

    return multiply


@pytest.mark.parametrize(
    ("function", "element", "total"),
    [("multiply_bf16", ml_dtypes.bfloat16, np.float32), ("multiply_int8", np.int8, np.int32)],
)
def test_products_of_integers_are_exact(multiply, function, element, total):
    per_word = 4 // np.dtype(element).itemsize
    rng, depth = np.random.default_rng(0), 16 * per_word
    c, a, b = (rng.integers(-128, 128, shape) for shape in [(16, 16), (16, depth), (depth, 16)])
    words = b.reshape(16, per_word, 16).swapaxes(1, 2)
    sums = multiply(function, c.astype(total), a.astype(element), words.astype(element))
    assert_array_equal(sums, c + a @ b)


def test_even_and_odd_products_are_summed_apart_and_denormals_are_zero(multiply):
    a, b = np.zeros((2, 16, 32), ml_dtypes.bfloat16)
    a[0, :3] = 2.0**30, 1, -(2.0**30)
    a[1, 0] = 2.0**-130
    b[:] = 2.0**20
    sums = multiply("multiply_bf16", np.zeros((16, 16), np.float32), a, b)
    assert_array_equal(sums[:2, 0], [2.0**20, 0])


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (f"unit.configure(config()){MULTIPLY}", "#NM"),
        (f"ask_permission(){MULTIPLY}", "#UD: the tile is not configured"),
        (f"{READY}unit.release(){MULTIPLY}", "#UD: the tile is not configured"),
        (f"{READY}unit.configure(config(palette=0)){MULTIPLY}", "#UD: the tile is not configured"),
        (f"{READY}unit.configure(config([16] * 7, [64] * 7)){MULTIPLY}", "#UD: the tile is not"),
        (f"{READY}unit.configure(config(row_bytes=[62] * 8)){MULTIPLY}", "not whole words"),
        (f"{READY}unit.configure(config(rows=[8] * 8)){MULTIPLY}", "do not fit a product"),
        (f"{READY}unit.configure(config(rows=[8] + [16] * 7)){MULTIPLY}", "do not fit a product"),
        (f"{READY}unit.configure(config(row_bytes=[32] + [64] * 7)){MULTIPLY}", "do not fit"),
        (f"{READY}unit.square()", "#UD: a tile is used twice"),
        (f"{READY}unit.multiply_uint8(*tiles)", "not one of ours"),
        ("unit.configure(config(palette=2))", "#GP: no such palette"),
        ("unit.configure(config(reserved=b'1'))", "#GP: a reserved byte"),
        ("unit.configure(config(rows=[17] * 8))", "#GP: a tile is too large"),
        ("unit.configure(config(row_bytes=[68] * 8))", "#GP: a tile is too large"),
        ("unit.configure(config([16] * 9, [64] * 9))", "#GP: a tile is too large"),
        ("unit.configure(config(rows=[16] * 7))", "#GP: a tile has rows and no columns"),
        ("unit.configure(config(start_row=1))", "start_row"),
    ],
)
def test_faults(python, instructions, code, cause):
    process = python("-c", PRELUDE + code, instructions, "", "", "")
    assert process.returncode == -signal.SIGABRT and cause in process.stdout
