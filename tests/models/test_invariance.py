"""Within one back end, a row's output has the same bits however the row is run."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnxruntime_ep_amx.stored.folder import read_manifest
from onnxruntime_ep_amx.stored.onnx_files import load_model
from onnxruntime_ep_amx.text.encoding import Encoder
from tests.support.families import FAMILIES, FUSED
from tests.support.reference import open_rows, padded, random_rows
from tests.support.sessions import open_raw

ROWS = random_rows([1, 2, 15, 16, 17, 31, 33, 65, 140])
TEMPLATES = {
    "short": "Review: {text}",
    "past a block of keys": "<|im_start|>" + "the movie was good, " * 15 + "Review: {text}",
}


@pytest.fixture(params=["bf16", "int8", "int4"])
def weights(request):
    return request.param


@pytest.fixture(params=["classify", "embed"])
def folder(request, checkpoint, exported, weights):
    return exported(checkpoint(num_labels=19), task=request.param, weights=weights)


def alone(run, rows):
    return np.concatenate([run(padded([row])) for row in rows])


def test_batch_and_padding(folder, isa):
    run = open_raw(folder)
    expected = alone(run, ROWS)
    assert len(np.unique(expected, axis=0)) == len(ROWS)
    for side in ("left", "right"):
        assert_array_equal(run(padded(ROWS, side)), expected)
        assert_array_equal(run(padded(ROWS[::-1], side, pad_id=77, length=157)), expected[::-1])
        assert_array_equal(run(padded(ROWS[3:4], side, length=19)), expected[3:4])


@pytest.mark.parametrize(
    ("case", "task", "weights"),
    [
        *((case, task, "bf16") for case, task in FUSED if case in FAMILIES),
        *((case, "classify", "int8") for case in FAMILIES),
    ],
)
def test_families(family, exported, isa, case, task, weights):
    """Each row's positions start anew, and only a causal model may share what rows start with."""
    folder = exported(family(case, task), weights=weights)
    rows = [*ROWS[::2], ROWS[-1][:70], ROWS[-1][:40] + ROWS[2]]
    one_thread, run = open_rows(folder), open_rows(folder, threads=3)
    expected = np.concatenate([one_thread([row]) for row in rows])
    assert_array_equal(run(rows), expected)
    # In this much padding, a window holds nothing else.
    assert_array_equal(run(rows, "left", pad_id=77, length=256), expected)
    assert_array_equal(run(rows[:1], length=256), expected[:1])


def test_threads(folder, isa):
    for rows in (ROWS, ROWS[:1], ROWS[-1:]):
        expected = open_raw(folder, threads=1)(padded(rows))
        for threads in (2, 3, 8):
            assert_array_equal(open_raw(folder, threads)(padded(rows)), expected)


def test_shared_prefixes(folder, isa):
    trunk, *tails = random_rows([140, 1, 9, 40, 70], seed=1)
    forks = [1, 15, 16, 33, 64, 65, 129]
    rows = [trunk[:fork] + tails[index % 4] for index, fork in enumerate(forks)]
    rows += [trunk, trunk[:20], trunk, rows[2] + tails[2], rows[3][:50] + tails[1], tails[3]]
    run = open_raw(folder, threads=2)
    expected = alone(run, rows)
    for side in ("left", "right"):
        assert_array_equal(run(padded(rows, side)), expected)
        assert_array_equal(run(padded(rows[::-1], side)), expected[::-1])


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_templates_cached_start(checkpoint, exported, isa, weights, template):
    source = checkpoint(num_labels=19)
    folder = exported(source, template=template, weights=weights)
    start = Encoder(folder / "tokenizer.json", read_manifest(folder)).fixed_start()
    assert prefix_of(folder) == start and len(start) > 1

    tail, long_tail = random_rows([5, 70], seed=2)
    rows = [start + tail, start + long_tail, start, start[:1], start[:-1] + tail, tail]
    expected = alone(open_raw(exported(source, task="classify", weights=weights)), rows)

    # Each kind of row is a session's first run once, which must leave the cache right for the rest.
    for first in range(len(rows)):
        run = open_raw(folder, threads=1 + first % 2)
        assert_array_equal(run(padded([rows[first]]))[0], expected[first])
        assert_array_equal(run(padded(rows, "left")), expected)
    run = open_raw(folder)
    assert_array_equal(run(padded(rows)), expected)
    assert_array_equal(alone(run, rows), expected)


def test_a_hole_in_a_templates_start(checkpoint, exported, isa, weights):
    source = checkpoint(num_labels=19)
    folder = exported(source, template=TEMPLATES["past a block of keys"], weights=weights)
    inputs = padded([prefix_of(folder) + ROWS[2]] * 3)
    inputs["attention_mask"][0, 20:23] = inputs["attention_mask"][1, 0] = 0
    expected = open_raw(exported(source, task="classify", weights=weights))(inputs)
    run = open_raw(folder)
    for _ in ("the first run", "a later one"):
        assert_array_equal(run(inputs), expected)


def prefix_of(folder):
    graph = load_model(folder / "model.onnx").graph
    (packing,) = (node for node in graph if node.op_type == "PackTokens")
    return list(packing.attributes.get_ints("prefix"))
