"""Activations that a quantized graph rounds to 8 bits stay floats, as in the model it came from.

What is left of its quantization is the nodes that turn stored weights into floats.
"""

from collections.abc import Callable

import onnx_ir as ir

from ..building import Before
from ..constants import reader, scalar, stored
from ..recognition.scores import HIDDEN
from ..rewriting import (
    CONTRIB,
    NotFusable,
    either_order,
    given,
    made_by,
    operand,
    remove_unused,
    replace,
    sole_user,
)

# A quantizer lets these work on the codes.
MOVES = ("Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
UNKNOWN = "its integers are neither stored weights nor rounded activations"


def dequantize_activations(model: ir.Model, *, saturate: bool = False) -> None:
    """With `saturate`, a QuantizeLinear still clips to its range. It may have been trained so."""
    model.opset_imports.setdefault(CONTRIB, 1)
    for node in list(model.graph):
        if node.op_type.startswith(("QLinear", "QGemm")):
            reason = "it computes on integers throughout: quantize it in the QDQ format"
            raise NotFusable(reason, node.outputs[0])
        if node.op_type == "DequantizeLinear":
            _dequantize(node, saturate)
        elif node.op_type == "MatMulNBits":
            node.attributes.pop("accuracy_level", None)
        elif node.op_type in REWRITES:
            REWRITES[node.op_type](Before(node), node)
    remove_unused(model)


def _dequantize(node: ir.Node, saturate: bool) -> None:
    codes, op = operand(node), Before(node)
    rounding = codes.producer()
    if not rounding or rounding.op_type != "QuantizeLinear":
        if rounding:
            replace(node.outputs[0], _real(op, codes, operand(node, 1), given(node, 2)))
        return
    x = operand(rounding)
    if stored(x) is not None:
        return
    low, high = _range(rounding, node)
    if saturate and low > HIDDEN:  # A range that spans a mask says nothing of the scores.
        x = op.Clip(x, low, high)
    elif low == 0 and _is_affine(x):  # Quantizers drop a ReLU that the range implies.
        x = op.Relu(x)
    replace(node.outputs[0], x)


def _range(rounding: ir.Node, back: ir.Node) -> tuple[float, float]:
    """The least and the greatest number that survive the two nodes."""
    (scale, zero), again = (
        [scalar(x) if x else 0 for x in (given(node, 1), given(node, 2))]
        for node in (rounding, back)
    )
    point = given(rounding, 2)
    named = ir.DataType(rounding.attributes.get_int("output_dtype") or ir.DataType.UINT8)
    dtype = point.dtype if point and point.dtype else named
    if scale is None or zero is None or [scale, zero] != again or not dtype.is_integer():
        raise NotFusable("it does not round an activation by one fixed scale", back.outputs[0])
    return (dtype.min - zero) * scale, (dtype.max - zero) * scale


def _is_affine(x: ir.Value) -> bool:
    add = made_by(x, "Add")
    terms = (operand(add, 0), operand(add, 1)) if add else (x,)
    return any(made_by(term, kind) for term in terms for kind in ("Conv", "Gemm", "MatMul"))


def _real(
    op: Before, codes: ir.Value, scale: ir.Value, zero: ir.Value | None, by_column: bool = False
) -> ir.Value:
    """The floats that `codes` stand for."""
    node = codes.producer()
    if node and node.op_type == "DynamicQuantizeLinear":
        if tuple(node.outputs) == (codes, scale, zero):
            return operand(node)
    elif stored(scale) is not None:
        scales = reader(scale)()
        if codes.is_initializer() and (scales.size == 1 or (by_column and scales.ndim == 1)):
            # The standard operator has no axis before opset 13.
            return op.DequantizeLinear(codes, scale, zero, axis=-1, domain=CONTRIB)
        if node and node.op_type in MOVES and scales.size == 1:
            source = _real(op, operand(node), scale, zero)
            return op.like(node, node.op_type, source, *node.inputs[1:])
    raise NotFusable(UNKNOWN, codes)


def _integer_product(op: Before, node: ir.Node) -> None:
    """Cast(product of the codes) * (the first's scale * the second's)"""
    cast = sole_user(node.outputs[0])
    scaling = sole_user(cast.outputs[0]) if cast and cast.op_type == "Cast" else None
    factors = either_order(scaling) if scaling and scaling.op_type == "Mul" else ()
    scales = next((mul for _, factor in factors if (mul := made_by(factor, "Mul"))), None)
    if not scaling or not scales:
        raise NotFusable("it does not scale an integer product at once", node.outputs[0])
    a, b = operand(node, 0), operand(node, 1)
    of_a, of_b = operand(scales, 0), operand(scales, 1)
    if any(x.producer() and x.producer() is s.producer() for x, s in ((a, of_b), (b, of_a))):
        of_a, of_b = of_b, of_a
    kind = node.op_type.removesuffix("Integer")
    op = Before(scaling)
    x = _real(op, a, of_a, given(node, 2))
    weights = _real(op, b, of_b, given(node, 3), by_column=kind == "MatMul")
    replace(scaling.outputs[0], op.like(node, kind, x, weights))


def _dynamic_matmul(op: Before, node: ir.Node) -> None:
    weights = _real(op, operand(node, 1), operand(node, 2), given(node, 3), by_column=True)
    replace(node.outputs[0], op.plus(op.MatMul(operand(node), weights), given(node, 4)))


def _matmul_to_float(op: Before, node: ir.Node) -> None:
    x = _real(op, operand(node, 0), operand(node, 2), given(node, 4))
    weights = _real(op, operand(node, 1), operand(node, 3), given(node, 5), by_column=True)
    replace(node.outputs[0], op.plus(op.MatMul(x, weights), given(node, 6)))


def _attention(op: Before, node: ir.Node) -> None:
    x = _real(op, operand(node, 0), operand(node, 3), given(node, 6))
    weights = _real(op, operand(node, 1), operand(node, 4), given(node, 7), by_column=True)
    _become(node, "Attention", x, weights, given(node, 2), given(node, 5), given(node, 8))


def _embed_norm(op: Before, node: ir.Node) -> None:
    weights = [
        codes and _real(op, codes, operand(node, index + 6), given(node, index + 11))
        for index, codes in enumerate(node.inputs[2:7], 2)
    ]
    _become(node, "EmbedLayerNormalization", *node.inputs[:2], *weights, given(node, 7))


def _become(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    node.op_type = op_type
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


REWRITES: dict[str, Callable[[Before, ir.Node], None]] = {
    "ConvInteger": _integer_product,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulInteger": _integer_product,
    "MatMulIntegerToFloat": _matmul_to_float,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embed_norm,
}
