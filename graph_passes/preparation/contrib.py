"""The operators that ONNX Runtime's own optimizer writes are spelled out in standard ones."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .. import building
from ..building import Before
from ..constants import dims
from ..recognition.mixers import is_mixer
from ..rewriting import (
    CONTRIB,
    PADDED,
    NotFusable,
    given,
    made_by,
    nodes_of,
    operand,
    remove_unused,
    replace,
)
from .contrib_decoders import group_query_attention, rotary_embedding

# ONNX Runtime has these in the standard domain, at opsets where ONNX does not.
UNOFFICIAL = ("SimplifiedLayerNormalization", "LayerNormalization")
# Transpositions of any rank, which is not known yet.
SWAP, BATCH_FIRST = "...ij->...ji", "i...j->...ij"

Results = Sequence[ir.Value | None]


def lower_contrib(model: ir.Model) -> None:
    for node in list(model.graph):
        if is_mixer(node) or (not node.domain and node.op_type != "SimplifiedLayerNormalization"):
            continue
        name = f"{node.domain}:{node.op_type}"
        if node.domain not in ("", CONTRIB) or node.op_type not in LOWERINGS:
            raise NotFusable(f"it holds {name}, not a standard operator")
        results = LOWERINGS[node.op_type](Before(node), node)
        for index, output in enumerate(node.outputs):
            if output.uses() or output.is_graph_output():
                if index >= len(results) or (result := results[index]) is None:
                    raise NotFusable(f"it uses output {index} of {name}", output)
                replace(output, result)
    remove_unused(model)
    for domain in set(model.opset_imports) - {"", PADDED}:
        del model.opset_imports[domain]


def finish_transposes(graph: ir.Graph) -> None:
    """Once ranks are known, those transpositions take their usual form."""
    for node in nodes_of(graph, "Einsum"):
        if (equation := node.attributes.get_string("equation")) in (SWAP, BATCH_FIRST):
            *leading, rows, last = range(len(dims(operand(node))))
            axes = [*leading, rows]
            order = [*leading, last, rows] if equation == SWAP else [*axes[1:], 0, last]
            replace(node.outputs[0], Before(node).Transpose(operand(node), perm=order))


def _rms_norm(op: Before, node: ir.Node) -> Results:
    if node.attributes.get_int("axis", -1) != -1:
        raise NotFusable("it normalises over several axes", node.outputs[0])
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return [building.rms_norm(op, operand(node), operand(node, 1), epsilon)]


def _skip_norm(op: Before, node: ir.Node) -> Results:
    centred = node.op_type == "SkipLayerNormalization"
    x, skip, gain = (operand(node, index) for index in range(3))
    total = op.Add(op.plus(x, given(node, 4 if centred else 3)), skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    if centred:
        normed = op.LayerNormalization(total, gain, given(node, 3), epsilon=epsilon)
    else:
        normed = building.rms_norm(op, total, gain, epsilon)
    return normed, None, None, total


def _embed_norm(op: Before, node: ir.Node) -> Results:
    ids, types, words, places, kinds, gain, bias, mask, positions = (
        given(node, index) for index in range(9)
    )
    total = op.plus(op.Gather(words, ids), op.Gather(kinds, types) if types else None)
    total = op.Add(total, op.Gather(places, positions or building.columns(op, operand(node))))
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    lengths = op.ReduceSum(mask, [1], keepdims=0) if mask else None
    return op.LayerNormalization(total, gain, bias, epsilon=epsilon), lengths, total


def _attention(op: Before, node: ir.Node) -> Results:
    if given(node, 4) or node.attributes.get_int("do_rotary"):
        raise NotFusable(f"its {CONTRIB}:Attention has a cache or rotates", node.outputs[0])
    projected = op.plus(op.MatMul(operand(node), operand(node, 1)), given(node, 2))
    if sizes := node.attributes.get_ints("qkv_hidden_sizes"):
        qkv = op.several(3, "Split", projected, list(sizes), axis=-1)
    else:
        qkv = op.several(3, "Split", projected, axis=-1, num_outputs=3)
    return [_attend(op, node, qkv, given(node, 3), given(node, 5))]


def _multi_head_attention(op: Before, node: ir.Node) -> Results:
    if given(node, 6) or not given(node, 2):
        raise NotFusable(f"its {CONTRIB}:MultiHeadAttention has a cache or packed inputs")
    qkv = [operand(node, index) for index in range(3)]
    if bias := given(node, 3):
        biases = op.several(3, "Split", bias, num_outputs=3)
        qkv = [op.Add(x, part) for x, part in zip(qkv, biases, strict=True)]
    return [_attend(op, node, qkv, given(node, 4), given(node, 5))]


def _attend(
    op: Before, node: ir.Node, qkv: Sequence[ir.Value], mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    split = [0, 0, node.attributes.get_int("num_heads"), -1]
    q, k, v = (op.Transpose(op.Reshape(x, split), perm=[0, 2, 1, 3]) for x in qkv)
    scale = node.attributes.get_float("scale")
    scores = op.plus(building.scaled_scores(op, q, k, scale), bias)
    hidden = node.attributes.get_float("mask_filter_value", -1e4)
    if mask:
        # The optimizer sums the mask to lengths, which say the same only of padding at the end.
        while summed := made_by(mask, "ReduceSum") or made_by(mask, "Cast"):
            mask = operand(summed)
        shape = op.Concat([0, 1, -1], op.Shape(mask, start=-1), axis=0)
        seen = op.Reshape(op.Cast(mask, to=ir.DataType.BOOL), shape)
        scores = op.Add(scores, op.Where(seen, 0.0, hidden))
    if node.attributes.get_int("unidirectional", 0):
        columns = building.columns(op, qkv[0])
        earlier = op.LessOrEqual(columns, op.Unsqueeze(columns, [1]))
        scores = op.Where(earlier, scores, np.finfo(np.float32).min)
    return building.weighted_values(op, scores, v)


def _biased(activation: Callable[[Before, ir.Value], ir.Value]) -> Callable[..., Results]:
    return lambda op, node: [activation(op, op.plus(operand(node), given(node, 1)))]


def _quick_gelu(op: Before, node: ir.Node) -> Results:
    x = operand(node)
    return [op.Mul(x, op.Sigmoid(op.Mul(x, node.attributes.get_float("alpha", 1.702))))]


def _scaled_matmul(op: Before, node: ir.Node) -> Results:
    factors = [operand(node, 0), operand(node, 1)]
    for index, letter in enumerate("AB"):
        for attribute, equation in ((f"transBatch{letter}", BATCH_FIRST), (f"trans{letter}", SWAP)):
            if node.attributes.get_int(attribute):
                factors[index] = op.Einsum(factors[index], equation=equation)
    return [op.Mul(op.MatMul(*factors), node.attributes.get_float("alpha", 1.0))]


def _activated_gemm(op: Before, node: ir.Node) -> Results:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    activation = attributes.pop("activation")
    if activation not in ("Relu", "Sigmoid", "Tanh"):
        raise NotFusable(f"its {CONTRIB}:FusedGemm ends in {activation}", node.outputs[0])
    return [getattr(op, activation)(op.Gemm(*node.inputs, **attributes))]


LOWERINGS: dict[str, Callable[[Before, ir.Node], Results]] = {
    "Attention": _attention,
    "BiasGelu": _biased(building.gelu),
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": _biased(building.gelu_tanh),
    "FusedGemm": _activated_gemm,
    "FusedMatMul": _scaled_matmul,
    "Gelu": _biased(building.gelu),
    "GroupQueryAttention": group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": _quick_gelu,
    "RotaryEmbedding": rotary_embedding,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
