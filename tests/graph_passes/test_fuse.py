from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxruntime_ep_amx.graph_passes import fuse, pipeline
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.running.sessions import open_session
from onnxruntime_ep_amx.stored.onnx_files import load_model, save_model
from tests.support.graphs import fuse_unpacked, interpret
from tests.support.reference import FP32_TOLERANCE, padded, random_rows, relative_error

KINDS = ["classifier", "labels", "embedder"]


def awkward_batch():
    feeds = padded(random_rows([37, 1, 18, 20, 9]))
    feeds["attention_mask"][2, :5] = 0
    feeds["attention_mask"][3, 4:7] = 0
    feeds["input_ids"][4, 7:9] = 0  # Attended, though it is the pad id.
    return feeds


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    return save_model(model, folder)


def test_the_graph_is_the_documented_one(exported, capsys):
    model = load_model(exported("classifier")[1])
    capsys.readouterr()
    report = fuse(model, prefix=[5, 6], max_length=777)

    assert [node.op_type for node in model.graph] == [
        *("CheckVersion", "PackTokens", "RotaryTable", "Gather", "Cast"),
        *("Layers", "Head"),
    ]
    assert {name: a.value for name, a in model.graph[1].attributes.items()} == {
        "vocab_size": 419,
        "max_length": 777,
        "pooling": "last_not_pad",
        "pad_id": 0,
        "prefix": (5, 6),
    }
    assert not report.left
    assert "2 QkvProjection, 2 Attention, 2 Linear, 2 Mlp" in capsys.readouterr().err


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_bodies_compute_what_the_standard_graph_does(exported, kind):
    path, feeds = exported(kind)[1], awkward_batch()
    model = load_model(path)
    assert not fuse_unpacked(model).left
    expected = ort.InferenceSession(path).run(None, feeds)[0]
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE


def test_declared_shapes_are_those_of_a_run(exported, tmp_path):
    """ONNX Runtime reuses buffers by them, so one name must never stand for two sizes."""
    model = load_model(exported("classifier")[1])
    fuse(model)
    onnx.checker.check_model(saved(model, tmp_path / "plain"), full_check=True)

    values = [value for node in model.graph for value in node.outputs]
    values = [value for value in values if value.dtype != ir.DataType.BFLOAT16]
    model.graph.outputs[:] = values
    results = open_session(saved(model, tmp_path / "all")).run(None, awkward_batch())
    sizes = {"batch": 5}
    for value, result in zip(values, results, strict=True):
        assert result.dtype == value.dtype.numpy()
        for dim, size in zip(value.shape, result.shape, strict=True):
            assert size == (dim if isinstance(dim, int) else sizes.setdefault(dim.value, size))
    assert sizes.keys() == {"batch", "tokens", "packed_tokens", "plan_size"}


@pytest.mark.parametrize("kind", KINDS)
def test_pooling_in_the_last_layer_changes_no_bit(exported, kind, isa, tmp_path, monkeypatch):
    def run(name):
        model = load_model(exported(kind)[1])
        report = fuse(model)
        session = open_session(saved(model, tmp_path / name))
        return report.pooled_last_layer, session.run(None, awkward_batch())[0]

    was_pooled, pooled = run("pooled")
    monkeypatch.setattr(pipeline, "pool_last_layer", lambda model: None)
    still_pooled, whole = run("whole")
    assert was_pooled and not still_pooled
    np.testing.assert_array_equal(pooled, whole)


def test_no_layer_weights_are_read_before_they_are_written(exported, tmp_path):
    model, reads = load_model(exported("classifier")[1]), Counter()

    def counted(name, tensor):
        return ir.LazyTensor(lambda: reads.update([name]) or tensor, tensor.dtype, tensor.shape)

    matrices = [name for name in model.graph.initializers if name.endswith("proj.weight")]
    for name in matrices:
        value = model.graph.initializers[name]
        value.const_value = counted(name, value.const_value)
    fuse(model)
    assert not reads
    saved(model, tmp_path)
    assert len(matrices) == 14 and reads == Counter(matrices)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_the_embedding_is_as_narrow_as_loses_nothing(exported, dtype):
    model = load_model(exported("classifier")[1])
    (value,) = [v for v in model.graph.initializers.values() if v.shape == (419, 72)]
    table = np.round(value.const_value.numpy() * 8)
    table[-1, -1] = dtype(1 / 3)
    value.const_value = ir.tensor(table, name=value.name)
    fuse(model)
    (stored,) = [v.const_value for v in model.graph.initializers.values() if v.shape == (419, 72)]
    assert stored.numpy().dtype == dtype
    np.testing.assert_array_equal(stored.numpy().astype(np.float32), table)


def test_an_unknown_weight_format_is_refused(exported):
    with pytest.raises(AmxError, match="bf16, int8 or int4, not 'int2'"):
        fuse(load_model(exported("classifier")[1]), weights="int2")
