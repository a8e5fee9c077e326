"""The nodes that decode stored integers give way to the weights that they stand for."""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ..building import Before
from ..constants import Array, add_constant, add_lazy, integers, reader, stored
from ..probing import compile_part
from ..quantized import Quantized, QuantizedTensor
from ..rewriting import CONTRIB, NotFusable, given, made_by, operand, remove_unused, replace

Read = Callable[[], Array]


def dequantize_weights(model: ir.Model) -> None:
    for node in list(model.graph):
        if decode := DECODERS.get(node.op_type):
            replace(node.outputs[0], decode(Before(node), node))
    remove_unused(model)


def _linear(op: Before, node: ir.Node) -> ir.Value:
    read, scales = _codes(operand(node)), _floats(operand(node, 1))
    zeros = _floats(zero) if (zero := given(node, 2)) else np.zeros_like(scales)
    codes = read()
    axis = node.attributes.get_int("axis", 1) % max(codes.ndim, 1)
    block = node.attributes.get_int("block_size", 0)
    if codes.ndim != 2 or codes.itemsize > 1:
        if block:
            raise NotFusable("it quantizes in blocks what is no matrix of bytes", node.outputs[0])
        zeros, scales = (_along(x, axis, codes.ndim) for x in (zeros, scales))
        return add_constant(op.graph, "dequantized", np.asarray((codes - zeros) * scales, "f"))

    # A row has its own scales, and its blocks lie along it.
    by_column = scales.size > 1 and axis == (0 if block else 1)
    rows, width = codes.shape[::-1] if by_column else codes.shape
    zeros, scales = (x.T if by_column else x for x in (zeros, scales))
    by_row = (lambda: read().T) if by_column else read
    matrix = _matrix(op, (rows, width), by_row, block or width, zeros, scales)
    return op.Transpose(matrix, perm=[1, 0]) if by_column else matrix


def _matmul_n_bits(op: Before, node: ir.Node) -> ir.Value:
    if given(node, 4) or node.attributes.get_int("weight_prepacked"):
        raise NotFusable("its MatMulNBits has reordered or prepacked weights", node.outputs[0])
    rows, width = (node.attributes[name].as_int() for name in "NK")
    matrix = _blocks(op, node, operand(node, 1), rows, width)
    return op.plus(op.MatMul(operand(node), op.Transpose(matrix, perm=[1, 0])), given(node, 5))


def _matmul_bnb4(op: Before, node: ir.Node) -> ir.Value:
    """Its codes name levels, the first in a byte's high bits, and its blocks run across rows."""
    rows, width, block = (node.attributes[name].as_int() for name in ("N", "K", "block_size"))
    if not node.attributes.get_int("transB", 1):
        raise NotFusable("its MatMulBnb4 has its weights transposed", node.outputs[0])
    read, scales = _codes(operand(node, 1)), _floats(operand(node, 2))
    levels = _bnb4_levels(node.attributes["quant_type"].as_int())

    def decode() -> Array:
        codes = np.stack(np.divmod(read(), 16), axis=-1).ravel()[: rows * width]
        return np.reshape(levels[codes] * scales.repeat(block)[: codes.size], (rows, width))

    matrix = add_lazy(op.graph, "decoded", (rows, width), decode)
    return op.MatMul(operand(node), op.Transpose(matrix, perm=[1, 0]))


@functools.cache
def _bnb4_levels(kind: int) -> Array:
    """The 16 numbers of FP4 or NF4, as ONNX Runtime has them."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18, CONTRIB: 1})
    every_code = np.arange(0x01, 0x100, 0x22, dtype=np.uint8)
    arrays = np.ones((1, 1), np.float32), every_code, np.ones(1, np.float32)
    sizes = {"N": 16, "K": 1, "block_size": 16, "quant_type": kind}
    inputs = [add_constant(graph, "constant", array) for array in arrays]
    graph.append(node := ir.node("MatMulBnb4", inputs, sizes, domain=CONTRIB))
    return compile_part(graph, node.outputs)({})[0].ravel()


def _gather_blocks(op: Before, node: ir.Node) -> ir.Value:
    codes, attributes = _codes(operand(node))(), node.attributes
    axes = attributes.get_int("gather_axis", 0), attributes.get_int("quantize_axis", 1)
    if codes.ndim != 2 or axes not in ((0, 1), (0, -1)):
        raise NotFusable("its GatherBlockQuantized does not look up rows", node.outputs[0])
    width = codes.shape[1] * (8 // attributes.get_int("bits", 4) if codes.dtype == np.uint8 else 1)
    return op.Gather(_blocks(op, node, operand(node), len(codes), width), operand(node, 1))


def _blocks(op: Before, node: ir.Node, codes: ir.Value, rows: int, width: int) -> ir.Value:
    """Both of ONNX Runtime's operators put several codes in a uint8, the first in its low bits."""
    bits = node.attributes.get_int("bits", 4)
    if bits not in (2, 4, 8):
        raise NotFusable(f"its weights have {bits} bits", node.outputs[0])

    def unpacked(array: Array) -> Array:
        array = array.reshape(rows, -1)
        if array.dtype != np.uint8:
            return array
        fields = [array >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, axis=-1).reshape(rows, -1)

    read, scales = _codes(codes), _floats(operand(node, 2)).reshape(rows, -1)
    if zero := given(node, 3):
        zeros = unpacked(_constant(zero)())[:, : scales.shape[1]].astype(np.float32)
    else:
        zeros = np.full((1, 1), 2 ** (bits - 1) if read().dtype == np.uint8 else 0, np.float32)
    block = node.attributes.get_int("block_size", 128)
    return _matrix(op, (rows, width), lambda: unpacked(read()), block, zeros, scales)


def _matrix(
    op: Before, shape: tuple[int, int], read: Read, block: int, zeros: Array, scales: Array
) -> ir.Value:
    def groups() -> Array:
        codes = read()
        codes = codes if codes.dtype == np.uint8 else codes.astype(np.int8, copy=False)
        if missing := -codes.shape[1] % block:
            codes = np.pad(codes, ((0, 0), (0, missing)))
        return codes.reshape(len(codes), -1, block)

    zeros, scales = (x.reshape(len(x) if x.ndim else 1, -1, 1) for x in (zeros, scales))
    return add_constant(op.graph, "codes", QuantizedTensor(Quantized(shape, groups, zeros, scales)))


def _codes(value: ir.Value) -> Read:
    node = value.producer()
    if node and node.op_type == "QuantizeLinear":
        return _rounded(node)
    read = _constant(value)
    if not ir.DataType.from_numpy(read().dtype).is_integer():
        raise NotFusable("its weights are floats of 8 bits or fewer", value)
    return read


def _rounded(node: ir.Node) -> Read:
    """Training with quantization leaves float weights, which the graph rounds."""
    read, scales, zero = _constant(operand(node)), _floats(operand(node, 1)), given(node, 2)
    dtype = zero.dtype if zero else None
    if not zero or not dtype or not dtype.is_integer() or node.attributes.get_int("block_size"):
        raise NotFusable("it rounds its weights in blocks, or with no zero point", node.outputs[0])
    zeros, axis = _floats(zero), node.attributes.get_int("axis", 1)

    def codes() -> Array:
        x = read()
        steps = np.rint(x / _along(scales, axis, x.ndim)) + _along(zeros, axis, x.ndim)
        return np.asarray(steps.clip(dtype.min, dtype.max), dtype.numpy())

    return codes


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def _constant(value: ir.Value) -> Read:
    # A head that is tied to the embeddings lends them its codes, in another shape.
    if (reshape := made_by(value, "Reshape")) and (shape := integers(operand(reshape, 1))):
        read = _constant(operand(reshape))
        return lambda: read().reshape(shape)
    if not value.is_initializer() and stored(value) is None:
        raise NotFusable("it computes its quantized weights", value)
    return reader(value)


def _floats(value: ir.Value) -> Array:
    return _constant(value)().astype(np.float32)


DECODERS: dict[str, Callable[[Before, ir.Node], ir.Value]] = {
    "DequantizeLinear": _linear,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulNBits": _matmul_n_bits,
}
