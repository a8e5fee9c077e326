"""Our standard graph, with one change. It is fused only where it still computes the same."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from onnxruntime_ep_amx.graph_passes import NotFusable, fuse
from onnxruntime_ep_amx.graph_passes.constants import add_constant
from onnxruntime_ep_amx.stored.onnx_files import load_model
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
    e.change_mask(lambda mask: e.Where(mask, slopes, -1e9))


def dynamic_rope(e):
    length = e.Cast(e.Size(e.columns), to=ir.DataType.FLOAT)
    e.change_angles(lambda angles: e.Div(angles, e.Max(e.Div(length, 16384.0), 1.0)))


def positions_skip_holes(e):
    counts = e.Cast(e.Sub(e.CumSum(e.graph.inputs[1], 1), 1), to=ir.DataType.FLOAT)
    angles = e.Mul(e.Unsqueeze(counts, [2]), e.graph.initializers["rotary_frequencies.1"])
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


def relu_gate(e):
    e.node("Sigmoid", 1).op_type = "Relu"


def clipped_gate(e):
    e.wrap("Sigmoid", 0, lambda x: e.Clip(x, -3.0, 3.0), index=1)


def bidirectional(e):
    for index in (0, 1):
        e.wrap("Attention", 3, lambda _: e.Or(e.attended, e.Less(e.Abs(e.distances), 0)), index)


def dilated(e):
    e.change_mask(lambda mask: e.And(mask, e.Equal(e.Mod(e.distances, 2), 0)))


def bias_by_column(e):
    bias = e.Mul(e.Cast(e.Mod(e.columns, 3), to=ir.DataType.FLOAT), 0.5)
    e.change_mask(lambda mask: e.Where(mask, bias, -1e9))


def yarn(e):
    for index in range(4):
        for table in (1, 2):
            e.wrap("RotaryEmbedding", table, lambda x: e.Mul(x, 1.2), index)


def everywhere(op_type, **attributes):
    def change(e):
        for index in range(4):
            e.set(op_type, index, **attributes)

    return change


def first_attended(e):
    e.wrap("GatherND", 1, lambda _: e.ArgMax(e.graph.inputs[1], axis=1))


def second_attended(e):
    count = e.CumSum(e.graph.inputs[1], 1)
    e.wrap("GatherND", 1, lambda _: e.ArgMax(e.Min(count, 2), axis=1))


def additive_mask(e):
    e.change_mask(lambda mask: e.Where(mask, 0.0, -1e9))


def fused_after(exported, change, long=False):
    """The report, once the fused graph is seen to compute what the changed one does."""
    model, feeds = load_model(exported("classifier")[1]), padded(random_rows([21, 3, 8]), "left")
    feeds["attention_mask"][0, 4:6] = 0
    change(Editor(model))
    ir.external_data.load_to_model(model)
    (expected,) = ort.InferenceSession(ir.to_proto(model).SerializeToString()).run(None, feeds)
    report = fuse_unpacked(model, max_length=MAX_LENGTH if long else 300)
    assert relative_error(interpret(model, feeds)[0], expected) < FP32_TOLERANCE
    return report


# These show only on long rows, which take time to probe.
ON_LONG_ROWS = ("window past the probes", "alibi", "dynamic rope", "length-dependent scale")
ON_LONG_ROWS += ("long window", "window past the limit")

LOOK_ALIKES = {
    "window past the probes": (window(16384), "sliding window of 16384"),
    "dilated": (dilated, "not causal, full or a sliding window"),
    "alibi": (alibi, "bias is not known past"),
    "bias by column": (bias_by_column, "no function of distance"),
    "capped scores": (lambda e: e.set("Attention", softcap=2.0), "caps its scores"),
    "dynamic rope": (dynamic_rope, f"on {MAX_LENGTH} tokens, its rotary table"),
    "positions skip holes": (positions_skip_holes, "rotary table"),
    "interleaved rope": (everywhere("RotaryEmbedding", interleaved=1), "two halves"),
    "scaled cosine": (
        lambda e: e.wrap("RotaryEmbedding", 1, lambda cos: e.Mul(cos, 1.01)),
        "do not share a rotary embedding",
    ),
    "length-dependent scale": (length_dependent_scale, "passes through a Mul"),
    "clipped values": (
        lambda e: e.wrap("Attention", 2, lambda v: e.Clip(v, -1.0, 1.0)),
        "passes through a Clip",
    ),
    "two epsilons": (lambda e: e.set("RMSNormalization", 1, epsilon=0.1), "differ in epsilon"),
    "causal and not": (
        lambda e: e.change_mask(lambda mask: e.Or(mask, e.attended)),
        "some of its layers are causal",
    ),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_attention_that_we_lack_is_left_and_reported(exported, name, capsys):
    change, reason = LOOK_ALIKES[name]
    report = fused_after(exported, change, long=name in ON_LONG_ROWS)
    assert report.left["Attention"] + report.fused["Attention"] == report.fused["Mlp"] == 2
    assert report.left["Attention"] and reason in report.notes[0]
    assert reason in capsys.readouterr().err


VARIANTS = {
    "short window": (window(5), []),
    "long window": (window(4096), []),
    "window past the limit": (window(MAX_LENGTH), []),
    "bidirectional": (bidirectional, []),
    "additive mask": (additive_mask, []),
    "linear rope": (lambda e: e.change_angles(lambda angles: e.Mul(angles, 0.25)), []),
    "yarn": (yarn, []),
    "other scale": (lambda e: e.set("Attention", scale=0.1), []),
    "tiled heads": (tiled_heads, []),
    "an epsilon for each norm": (lambda e: e.set("RMSNormalization", epsilon=0.1), []),
    "first token": (first_attended, []),
    "second token": (second_attended, ["ArgMax", "GatherND"]),
    "other activation": (relu_gate, ["Mul", "Relu"]),
    "clipped activation": (clipped_gate, ["Clip", "Sigmoid"]),
    "clipped before pooling": (
        lambda e: e.wrap("GatherND", 0, lambda x: e.Clip(x, -1.0, 1.0)),
        ["Clip"],
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_keeps_its_fused_attention(exported, name, capsys):
    change, left = VARIANTS[name]
    report = fused_after(exported, change, long=name in ON_LONG_ROWS)
    assert report.fused["Attention"] == 2
    assert set(left) <= report.left.keys() if left else not report.left
    assert ("Left to ONNX Runtime" in capsys.readouterr().err) == bool(left)


def test_alibi_is_fused_where_the_probes_reach_every_distance(exported):
    assert not fused_after(exported, alibi).left


@pytest.mark.parametrize(
    "change",
    [
        lambda e: e.change_mask(lambda _: e.GreaterOrEqual(e.distances, 0)),
        lambda e: e.wrap("GatherND", 0, lambda x: e.CumSum(x, 1)),
    ],
    ids=["attention", "pooling"],
)
def test_a_graph_that_reads_padding_is_refused(exported, change):
    model = load_model(exported("classifier")[1])
    change(Editor(model))
    with pytest.raises(NotFusable, match="depend on what it computes at padding"):
        fuse(model, max_length=300)
