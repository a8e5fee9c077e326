"""Folders that `optimize` wrote from `optimized/original`, one for each version of its graph."""

import shutil
from pathlib import Path

import numpy as np

from onnxruntime_ep_amx.tools.optimize import optimize_model
from tests.dropin.graphs import ROWS, feeds_of
from tests.dropin.models import TOLERANCE, ours, stock
from tests.support.reference import relative_error

STORED = Path(__file__).with_name("optimized")
FEEDS = feeds_of([ROWS[0], *ROWS[5:]])


def states(folder, open_session=ours):
    return open_session(folder / "model.onnx").run(None, FEEDS)[0]


def test_version_2_keeps_its_zeros_and_names_the_command_that_mends_it(tmp_path, notices):
    folder = shutil.copytree(STORED / "graph_2", tmp_path / "folder")
    actual, expected = states(folder), states(STORED / "original", stock)
    assert relative_error(actual, expected * FEEDS["attention_mask"][..., None]) < TOLERANCE
    (notice,) = notices()
    assert f"ort-amx optimize ORIGINAL -o {folder}" in notice

    optimize_model(STORED / "original", folder)
    assert relative_error(states(folder), expected) < TOLERANCE
    assert sum("To mend it" in notice for notice in notices()) == 1
    padded = ours(folder / "model.onnx").run(None, feeds_of(ROWS[2:3]))[0]
    np.testing.assert_array_equal(padded[0, 3], padded[0, -1])


def test_version_4(notices):
    expected = states(STORED / "original", stock)
    assert relative_error(states(STORED / "graph_4"), expected) < TOLERANCE
    assert not notices()
