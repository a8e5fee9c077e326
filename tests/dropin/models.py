"""A tiny BERT as other exporters write one, and sessions of it with and without us."""

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored import cache

# Our kernels round operands to 16 bits, in each of a layer's six GEMMs.
TOLERANCE = 6**0.5 * 2.0**-8
NAMES = ("input_ids", "attention_mask", "token_type_ids")


def one_thread(**settings):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def ours(model, options=None, *arguments, **keywords):
    return amx.InferenceSession(model, options or one_thread(), *arguments, **keywords)


def stock(model, options=None):
    return ort.InferenceSession(model, options or one_thread())


def batch(lengths=(19, 2, 7), dtype=np.int32):
    mask = np.arange(max(lengths, default=3)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(5, 50, mask.shape)
    return {name: x.astype(dtype) for name, x in zip(NAMES, (ids, mask, ids % 2), strict=True)}


def is_fused(session):
    """Whether it gives the very bits of a graph in the cache."""
    graphs = [entry.folder / "model.onnx" for entry in cache.entries()]
    fused = (open_session(graph, 1).run(None, batch())[0] for graph in graphs if graph.exists())
    return any(np.array_equal(session.run(None, batch())[0], result) for result in fused)


def assert_agrees(session, reference, feeds=None):
    feeds = feeds or batch()
    for actual, expected in zip(session.run(None, feeds), reference.run(None, feeds), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert np.linalg.norm(actual - expected) <= TOLERANCE * np.linalg.norm(expected)


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)
