"""The operators that ONNX Runtime's own optimizer writes are spelled out in standard ones."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from .. import building
from ..building import Before
from ..constants import dims
from ..rewriting import NotFusable, made_by, nodes_of, operand, remove_unused, replace

CONTRIB = "com.microsoft"
# ONNX Runtime has these in the standard domain, at opsets where ONNX does not.
UNOFFICIAL = ("SimplifiedLayerNormalization", "LayerNormalization")
# Transpositions of any rank, which is not known yet.
SWAP, BATCH_FIRST = "...ij->...ji", "i...j->...ij"

Results = Sequence[ir.Value | None]


def lower_contrib(model: ir.Model) -> None:
    for node in list(model.graph):
        if not node.domain and node.op_type != "SimplifiedLayerNormalization":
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
    for domain in set(model.opset_imports) - {""}:
        del model.opset_imports[domain]


def finish_transposes(graph: ir.Graph) -> None:
    """Once ranks are known, those transpositions take their usual form."""
    for node in nodes_of(graph, "Einsum"):
        if (equation := node.attributes.get_string("equation")) in (SWAP, BATCH_FIRST):
            *leading, rows, last = range(len(dims(operand(node))))
            axes = [*leading, rows]
            order = [*leading, last, rows] if equation == SWAP else [*axes[1:], 0, last]
            replace(node.outputs[0], Before(node).Transpose(operand(node), perm=order))


def _input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def _plus(op: Before, x: ir.Value, term: ir.Value | None) -> ir.Value:
    return op.Add(x, term) if term else x


def _rms_norm(op: Before, node: ir.Node) -> Results:
    if node.attributes.get_int("axis", -1) != -1:
        raise NotFusable("it normalises over several axes", node.outputs[0])
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return [building.rms_norm(op, operand(node), operand(node, 1), epsilon)]


def _skip_norm(op: Before, node: ir.Node) -> Results:
    centred = node.op_type == "SkipLayerNormalization"
    x, skip, gain = (operand(node, index) for index in range(3))
    total = op.Add(_plus(op, x, _input(node, 4 if centred else 3)), skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    if centred:
        normed = op.LayerNormalization(total, gain, _input(node, 3), epsilon=epsilon)
    else:
        normed = building.rms_norm(op, total, gain, epsilon)
    return normed, None, None, total


def _embed_norm(op: Before, node: ir.Node) -> Results:
    ids, types, words, places, kinds, gain, bias, mask, positions = (
        _input(node, index) for index in range(9)
    )
    total = _plus(op, op.Gather(words, ids), op.Gather(kinds, types) if types else None)
    total = op.Add(total, op.Gather(places, positions or _columns(op, operand(node))))
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    lengths = op.ReduceSum(mask, [1], keepdims=0) if mask else None
    return op.LayerNormalization(total, gain, bias, epsilon=epsilon), lengths, total


def _columns(op: Before, x: ir.Value) -> ir.Value:
    return op.Range(0, op.Gather(op.Shape(x), 1), 1)


def _attention(op: Before, node: ir.Node) -> Results:
    if _input(node, 4) or node.attributes.get_int("do_rotary"):
        raise NotFusable(f"its {CONTRIB}:Attention has a cache or rotates", node.outputs[0])
    projected = _plus(op, op.MatMul(operand(node), operand(node, 1)), _input(node, 2))
    if sizes := node.attributes.get_ints("qkv_hidden_sizes"):
        qkv = op.several(3, "Split", projected, list(sizes), axis=-1)
    else:
        qkv = op.several(3, "Split", projected, axis=-1, num_outputs=3)
    return [_attend(op, node, qkv, _input(node, 3), _input(node, 5))]


def _multi_head_attention(op: Before, node: ir.Node) -> Results:
    if _input(node, 6) or not _input(node, 2):
        raise NotFusable(f"its {CONTRIB}:MultiHeadAttention has a cache or packed inputs")
    qkv = [operand(node, index) for index in range(3)]
    if bias := _input(node, 3):
        biases = op.several(3, "Split", bias, num_outputs=3)
        qkv = [op.Add(x, part) for x, part in zip(qkv, biases, strict=True)]
    return [_attend(op, node, qkv, _input(node, 4), _input(node, 5))]


def _attend(
    op: Before, node: ir.Node, qkv: Sequence[ir.Value], mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value:
    split = [0, 0, node.attributes.get_int("num_heads"), -1]
    q, k, v = (op.Transpose(op.Reshape(x, split), perm=[0, 2, 1, 3]) for x in qkv)
    head_dim = op.Cast(op.Gather(op.Shape(q), 3), to=ir.DataType.FLOAT)
    scale = node.attributes.get_float("scale") or op.Reciprocal(op.Sqrt(head_dim))
    scores = _plus(op, op.Mul(op.MatMul(q, op.Transpose(k, perm=[0, 1, 3, 2])), scale), bias)
    hidden = node.attributes.get_float("mask_filter_value", -1e4)
    if mask:
        # The optimizer sums the mask to lengths, which say the same only of padding at the end.
        while summed := made_by(mask, "ReduceSum") or made_by(mask, "Cast"):
            mask = operand(summed)
        shape = op.Concat([0, 1, -1], op.Shape(mask, start=-1), axis=0)
        seen = op.Reshape(op.Cast(mask, to=ir.DataType.BOOL), shape)
        scores = op.Add(scores, op.Where(seen, 0.0, hidden))
    if node.attributes.get_int("unidirectional", 0):
        columns = _columns(op, qkv[0])
        earlier = op.LessOrEqual(columns, op.Unsqueeze(columns, [1]))
        scores = op.Where(earlier, scores, np.finfo(np.float32).min)
    heads = op.MatMul(op.Softmax(scores), v)
    return op.Reshape(op.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, -1])


def _biased(activation: Callable[[Before, ir.Value], ir.Value]) -> Callable[..., Results]:
    return lambda op, node: [activation(op, _plus(op, operand(node), _input(node, 1)))]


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
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": _quick_gelu,
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
