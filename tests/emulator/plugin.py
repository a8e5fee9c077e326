"""A pytest plugin for a child process: it keeps only the tests of the back end amx, and can plant a
mistake for them to find."""

import tempfile
from pathlib import Path

import numpy as np

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.running import runtime
from tests.emulator.tiles import config


def pytest_addoption(parser):
    parser.addoption("--mistake", choices=MISTAKES)


def pytest_configure(config):
    if mistake := config.getoption("mistake"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        MISTAKES[mistake](Path(folder.name))


def pytest_collection_modifyitems(items):
    items[:] = [
        t for t in items if hasattr(t, "callspec") and t.callspec.params.get("isa") == "amx"
    ]


def pack_without_pairs(_folder):
    """Lays a tile out input by input, where the unit wants two inputs of a column side by side."""
    pack = _native.pack_weights

    def pack_wrongly(*arguments, **options):
        packed = pack(*arguments, **options)
        columns, inputs, _ = _native.describe_weights(packed)
        tile_rows = packed.view(np.uint16)[-columns * -(inputs // -32) * 32 :].reshape(-1, 16, 2)
        tile_rows[:] = tile_rows.swapaxes(1, 2).reshape(-1, 16, 2)
        return packed

    _native.pack_weights = pack_wrongly


def configure(folder, **shapes):
    """Overwrites the tile configuration in a copy of the shipped library."""
    shipped = Path(runtime.get_library_path()).read_bytes()
    assert config() in shipped
    copy = folder / "library.so"
    copy.write_bytes(shipped.replace(config(), config(**shapes)))
    runtime.get_library_path = lambda: str(copy)


MISTAKES = {
    "layout": pack_without_pairs,
    # The hardware accepts this, and leaves out half of every product.
    "small tiles": lambda folder: configure(folder, rows=[8] * 8, row_bytes=[32] * 8),
    "short tiles": lambda folder: configure(folder, rows=[8] * 8),
}
