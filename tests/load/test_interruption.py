"""A run that is stopped leaves its session right."""

import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_equal

from onnxruntime_ep_amx.export import export_model
from tests.load.traffic import Traffic
from tests.operators.nodes import REFUSALS, open_session
from tests.support.checkpoints import make_checkpoint
from tests.support.graphs import unstacked


def test_terminate_stops_a_long_first_run(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=40)
    traffic = Traffic(export_model(checkpoint, tmp_path / "out", template="A review: {text}"))
    ids = np.random.default_rng(0).integers(3, 100, (32, 1000))  # Seconds of work.
    session, options = traffic.open(threads=2), ort.RunOptions()
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(REFUSALS, match="terminate flag"):
        session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)}, options)
    assert_equal(traffic.serve(session), traffic.expected)


def test_first_runs_that_end_between_two_layers(isa, tmp_path):
    """One layer has then kept the prefix, more than once, and the other has not."""
    checkpoint = make_checkpoint(tmp_path / "checkpoint")
    with unstacked():
        traffic = Traffic(export_model(checkpoint, tmp_path / "out", template="A review: {text}"))
    model = onnx.load(traffic.path)
    graph = model.graph
    # A Reshape after the first attention, which fails for as long as the shape that we feed is bad.
    index, attention = next(
        pair for pair in enumerate(graph.node) if pair[1].op_type == "Attention"
    )
    graph.node.insert(
        index + 1, onnx.helper.make_node("Reshape", ["before", "shape"], attention.output)
    )
    attention.output[0] = "before"
    graph.input.append(onnx.helper.make_tensor_value_info("shape", onnx.TensorProto.INT64, [2]))

    session = open_session(model)
    for request in traffic.requests:
        with pytest.raises(REFUSALS, match="Reshape"):
            session.run(None, request | {"shape": np.int64([1, 1])})
    unchanged = {"shape": np.int64([0, 0])}
    logits = [session.run(None, request | unchanged)[0] for request in traffic.requests]
    assert_equal(logits, traffic.expected)
