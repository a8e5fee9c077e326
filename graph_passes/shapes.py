"""The type and shape of every value, which exporters record only in part."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from .constants import Array, add_constant, dims, is_weight
from .inputs import Inputs
from .rewriting import Builder, Matcher, NotFusable, Pattern, operand, rewrite

# Four primes, so that the ratio of a dimension's two sizes tells what it is made of.
SAMPLE, OTHER_SAMPLE = (3, 11), (2, 7)

Types = dict[ir.Value, tuple[ir.DataType, tuple[int, ...]]]


def trace_shapes(model: ir.Model, inputs: Inputs) -> None:
    """Give each value the shape that it has for a sample batch, and read all shapes off the ids.

    After this, what only borrows an activation's shape no longer depends on any weight.
    """
    sizes = [(1 if inputs.one_row_only else batch, n) for batch, n in (SAMPLE, OTHER_SAMPLE)]
    sample, other = (_trace(model, inputs, *size) for size in sizes)
    factors = [(1, batch, length, batch * length) for batch, length in sizes]
    graph = model.graph

    def shape_of(op: Matcher, x: Pattern) -> Pattern:
        return op.Shape(x, _outputs=["result"])

    def from_ids(op: Builder, x: ir.Value, result: ir.Value) -> ir.Value | None:
        if x is inputs.ids or x not in sample or len(sample[x][1]) != len(other[x][1]):
            return None
        node = result.producer()
        assert node is not None
        window = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        kinds, multiples = [], []
        for one, two in list(zip(sample[x][1], other[x][1], strict=True))[window]:
            fits = [i for i, (a, b) in enumerate(zip(*factors, strict=True)) if one * b == two * a]
            if not fits:
                return None
            kinds.append(fits[0])
            multiples.append(one // factors[0][fits[0]])

        def ints(numbers: list[int]) -> ir.Value:
            return add_constant(graph, "shape", np.array(numbers, np.int64))

        size = op.Shape(inputs.ids)
        choices = op.Concat(ints([1]), size, op.ReduceProd(size), axis=0)
        return op.Mul(op.Gather(choices, ints(kinds)), ints(multiples))

    for value, (dtype, shape) in sample.items():
        value.dtype, value.shape = dtype, ir.Shape(shape)
    rewrite(model, (shape_of, from_ids))


def _trace(model: ir.Model, inputs: Inputs, batch: int, length: int) -> Types:
    """Compute all that needs no weights. For the rest, infer only the type."""
    known = inputs.feeds(*["1" * length] * batch)
    types: Types = {value: _type_of(array) for value, array in known.items()}
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        types[value] = value.const_value.dtype, dims(value)
        if not (is_weight(value, rank=2) and min(dims(value)) > 1):
            known[value] = value.const_value.numpy()

    for node in model.graph:
        operands = list(filter(None, node.inputs))
        try:
            if node.op_type == "Shape":
                window = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
                results = [np.array(types[operand(node)][1][window], np.int64)]
            elif all(value in known for value in operands):
                evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=model.opset_imports)
                with np.errstate(all="ignore"):
                    results = evaluator.run(None, {v.name: known[v] for v in operands})  # type: ignore
            else:
                types |= _infer(node, model.opset_imports[""], types, known)
                continue
        except Exception as error:  # ONNX raises whatever the operator's own code does.
            raise NotFusable(
                f"it does not run on {batch} rows of {length} tokens: {error}", node.outputs[0]
            ) from error
        for value, result in zip(node.outputs, results, strict=False):
            known[value] = np.asarray(result)
            types[value] = _type_of(known[value])
    return types


def _infer(node: ir.Node, opset: int, types: Types, known: dict[ir.Value, Array]) -> Types:
    operands = {str(value.name): value for value in node.inputs if value}
    inferred = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        ir.to_proto(node),
        {name: onnx.helper.make_tensor_type_proto(*types[v]) for name, v in operands.items()},
        {
            name: onnx.numpy_helper.from_array(known[value])
            for name, value in operands.items()
            if value in known and math.prod(types[value][1]) <= 8  # Shapes, axes and bounds.
        },
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    tensors = {value: inferred[value.name].tensor_type for value in node.outputs if value.name}
    return {
        value: (ir.DataType(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim))
        for value, tensor in tensors.items()
    }


def _type_of(array: Array) -> tuple[ir.DataType, tuple[int, ...]]:
    return ir.DataType.from_numpy(array.dtype), array.shape
