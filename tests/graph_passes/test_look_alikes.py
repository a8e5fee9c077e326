"""Our standard graph, with one change that the fused operators do not compute."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxruntime_ep_amx.graph_passes import NotFusable, fuse
from onnxruntime_ep_amx.graph_passes.constants import add_constant
from onnxruntime_ep_amx.onnx_files import load_model
from tests.support.graphs import fuse_unpacked, interpret
from tests.support.reference import FP32_TOLERANCE, padded, random_rows, relative_error

MAX_LENGTH = 20_000


class Editor:
    """`edit.Add(x, 1)` appends a node, and `edit.wrap(value, change)` puts one in between."""

    def __init__(self, model):
        self.graph = model.graph

    def __getattr__(self, op_type):
        def append(*inputs, **attributes):
            node = ir.node(op_type, [self._value(x) for x in inputs], attributes)
            self.graph.append(node)
            return node.outputs[0]

        return append

    def _value(self, x):
        if isinstance(x, ir.Value):
            return x
        array = np.array(x)
        return add_constant(
            self.graph, "edit", array.astype("f") if array.dtype == float else array
        )

    def node(self, op_type, index=0):
        return [node for node in self.graph if node.op_type == op_type][index]

    def set(self, op_type, index=0, **attributes):
        for attribute in ir.convenience.convert_attributes(attributes):
            self.node(op_type, index).attributes.add(attribute)

    def wrap(self, op_type, operand, change, index=0):
        node = self.node(op_type, index)
        node.replace_input_with(operand, change(node.inputs[operand]))
        self.graph.sort()

    @property
    def columns(self):
        return self.node("Range").outputs[0]

    @property
    def distances(self):
        return self.Sub(self.Unsqueeze(self.columns, [1]), self.columns)

    @property
    def attended(self):
        return self.Unsqueeze(self.Cast(self.graph.inputs[1], to=ir.DataType.BOOL), [1, 2])

    def change_mask(self, change):
        self.wrap("Attention", 3, change, index=1)

    def change_angles(self, change):
        self.wrap("Cos", 0, change)
        self.wrap("Sin", 0, change)


def window(size):
    return lambda e: e.change_mask(lambda mask: e.And(mask, e.Less(e.distances, size)))


def alibi(e):
    slopes = e.Mul(e.Cast(e.distances, to=ir.DataType.FLOAT), -0.01)
    e.change_mask(lambda mask: e.Where(mask, slopes, -np.inf))


def dynamic_rope(e):
    length = e.Cast(e.Size(e.columns), to=ir.DataType.FLOAT)
    e.change_angles(lambda angles: e.Div(angles, e.Max(e.Div(length, 16384.0), 1.0)))


def positions_skip_holes(e):
    counts = e.Cast(e.Sub(e.CumSum(e.graph.inputs[1], 1), 1), to=ir.DataType.FLOAT)
    angles = e.Mul(e.Unsqueeze(counts, [2]), e.graph.initializers["rotary_frequencies"])
    e.change_angles(lambda _: angles)


def length_dependent_scale(e):
    factor = e.Max(e.Div(e.Cast(e.Size(e.columns), to=ir.DataType.FLOAT), 8192.0), 1.0)
    e.wrap("Attention", 0, lambda q: e.Mul(q, factor))


def tiled_heads(e):
    """Heads 0 1 0 1 0 1, where grouped-query attention reads 0 0 0 1 1 1."""
    for operand in (1, 2):
        e.wrap(
            "Attention",
            operand,
            lambda x: e.Reshape(e.Expand(e.Unsqueeze(x, [1]), [1, 3, 1, 1, 1]), [0, 6, -1, 20]),
        )


def relu(e):
    e.node("Sigmoid", 1).op_type = "Relu"


LOOK_ALIKES = {
    "short window": (window(5), "from position 5 on, as a sliding window"),
    "long window": (window(4096), "from position 4096 on, as a sliding window"),
    "window past the probes": (window(16384), "sliding window of 16384"),
    "bidirectional": (lambda e: e.change_mask(lambda _: e.attended), "not causal"),
    "sees padding": (
        lambda e: e.change_mask(lambda _: e.GreaterOrEqual(e.distances, 0)),
        "sees padding",
    ),
    "alibi": (alibi, "adds a bias"),
    "capped scores": (lambda e: e.set("Attention", softcap=50.0), "caps its scores"),
    "dynamic rope": (dynamic_rope, f"on {MAX_LENGTH} tokens, its rotary table"),
    "positions skip holes": (positions_skip_holes, "rotary table"),
    "interleaved rope": (lambda e: e.set("RotaryEmbedding", interleaved=1), "two halves"),
    "scaled rope": (
        lambda e: e.wrap("RotaryEmbedding", 1, lambda cos: e.Mul(cos, 1.01)),
        "rotary table",
    ),
    "length-dependent scale": (length_dependent_scale, "passes through .* Mul"),
    "clipped values": (
        lambda e: e.wrap("Attention", 2, lambda v: e.Clip(v, -1e3, 1e3)),
        "passes through .* Clip",
    ),
    "tiled heads": (tiled_heads, "not split and repeated in order"),
    "two epsilons": (lambda e: e.set("RMSNormalization", 1, epsilon=1e-5), "differ in epsilon"),
    "relu": (relu, "Mul, Relu left over"),
    "first token": (
        lambda e: e.wrap("GatherND", 1, lambda chosen: e.Mul(chosen, 0)),
        "pools neither",
    ),
}


@pytest.mark.parametrize(("change", "reason"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_refused_with_its_reason(exported, change, reason):
    model = load_model(exported("classifier")[1])
    change(Editor(model))
    with pytest.raises(NotFusable, match=reason):
        fuse(model, max_length=MAX_LENGTH)


def first_attended(e):
    e.wrap("GatherND", 1, lambda _: e.ArgMax(e.graph.inputs[1], axis=1))


def additive_mask(e):
    e.change_mask(lambda mask: e.Where(mask, 0.0, -1e9))


VARIANTS = {
    "window past the limit": (window(MAX_LENGTH), []),
    "additive mask": (additive_mask, []),
    "linear rope": (lambda e: e.change_angles(lambda angles: e.Mul(angles, 0.25)), []),
    "other scale": (lambda e: e.set("Attention", scale=0.1), []),
    "other pooling": (first_attended, ["ArgMax", "GatherND"]),
    "clipped before pooling": (
        lambda e: e.wrap("GatherND", 0, lambda x: e.Clip(x, -1.0, 1.0)),
        ["Clip", "GatherND"],
    ),
}


@pytest.mark.parametrize(("change", "left"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_keeps_what_it_computes(exported, change, left, capsys):
    model, feeds = load_model(exported("classifier")[1]), padded(random_rows([21, 3, 8]), "left")
    change(Editor(model))
    ir.external_data.load_to_model(model)
    (expected,) = ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)

    report = fuse_unpacked(model, max_length=MAX_LENGTH)
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE
    assert set(left) <= report.left.keys() if left else not report.left
    assert ("Left to ONNX Runtime" in capsys.readouterr().err) == bool(left)
