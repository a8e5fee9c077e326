"""The type and shape of every value, which exporters record only in part."""

import math
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from ..building import Before
from ..constants import Array, add_constant, dims, is_weight
from ..inputs import Inputs, Text, takes_one_row
from ..operators import mixed_width
from ..recognition.mixers import is_mixer
from ..rewriting import NotFusable, nodes_of, operand, remove_unused, replace

# Four primes, so that the ratio of a dimension's two sizes tells what it is made of.
SAMPLE, OTHER_SAMPLE = (3, 11), (2, 7)

Types = dict[ir.Value, tuple[ir.DataType, tuple[int, ...]]]


class Trace(NamedTuple):
    conditions: list[ir.Value]
    outputs_by_place: list[ir.Value]  # Those that are [batch, length, ...].


def trace_shapes(model: ir.Model, inputs: Inputs) -> Trace:
    """Give each value the shape that it has for a sample batch, and read all shapes off the input.

    After this, what only borrows a hidden state's shape no longer depends on it. Each If gives way
    to the branch that the sample takes: their conditions are returned, for the caller to check.
    """
    graph = model.graph
    sizes = [(1 if takes_one_row(inputs) else batch, n) for batch, n in (SAMPLE, OTHER_SAMPLE)]
    count = len(graph.outputs)
    (sample, known), (other_sample, other) = (_trace(model, inputs, *size) for size in sizes)
    by_place = [
        index
        for index, output in enumerate(graph.outputs[:count])
        if output in sample and [each[output][1][:2] for each in (sample, other_sample)] == sizes
    ]
    for value, (dtype, shape) in sample.items():
        value.dtype, value.shape = dtype, ir.Shape(shape)
    _fold_constants(graph, known, other)

    is_text = isinstance(inputs, Text)
    factors: list[tuple[int, ...]] = [
        (1, b, length, b * length) if is_text else (1, b) for b, length in sizes
    ]
    op = Before(graph[0])
    size = op.Shape(inputs.main, end=2 if is_text else 1)
    choices = op.Concat([1], size, op.ReduceProd(size), axis=0)
    for node in nodes_of(graph, "Shape"):
        (result,) = node.outputs
        if result not in known or known[result].shape != other[result].shape:
            continue
        pairs = zip(known[result], other[result], strict=True)
        kinds = [kind for pair in pairs if (kind := _kind(*pair, factors)) is not None]
        if kinds == [1, 2] and tuple(known[result]) == sizes[0]:
            replace(result, size)
        elif len(kinds) == len(known[result]):
            multiples = known[result] // np.array(factors[0])[kinds]
            op = Before(node)
            replace(result, op.Mul(op.Gather(choices, np.array(kinds, np.int64)), multiples))
    remove_unused(model)
    conditions = [graph.outputs.pop() for _ in graph.outputs[count:]]
    return Trace(conditions, [graph.outputs[index] for index in by_place])


def _kind(one: int, two: int, factors: list[tuple[int, ...]]) -> int | None:
    """Which of `factors` a dimension is a multiple of, given its size in both samples."""
    pairs = enumerate(zip(*factors, strict=True))
    return next((index for index, (a, b) in pairs if one * b == two * a), None)


def _fold_constants(
    graph: ir.Graph, known: dict[ir.Value, Array], other: dict[ir.Value, Array]
) -> None:
    """Compute now what depends only on small weights, and on dimensions that never change."""
    sizes: set[ir.Value] = set()  # Shapes, and parts of them.
    for node in graph:
        variable = [x for x in node.inputs if x and not x.is_initializer()]
        selects = node.op_type in ("Gather", "Slice") and variable == [operand(node)]
        if node.op_type == "Shape" or (selects and operand(node) in sizes):
            sizes.update(node.outputs)
        for value in node.outputs:
            if value not in known or value.is_graph_output():
                continue
            if not variable or (value in sizes and np.array_equal(known[value], other[value])):
                replace(value, add_constant(graph, "folded", known[value]))


def _trace(
    model: ir.Model, inputs: Inputs, batch: int, length: int
) -> tuple[Types, dict[ir.Value, Array]]:
    """Compute all that needs neither a matrix nor an image. For the rest, infer only the type."""
    feeds = inputs.feeds(*["1" * length] * batch)
    types: Types = {value: _type_of(array) for value, array in feeds.items()}
    known = feeds if isinstance(inputs, Text) else {}
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        types[value] = value.const_value.dtype, dims(value)
        if not (is_weight(value, rank=2) and min(dims(value)) > 1):
            known[value] = value.const_value.numpy()

    for node in model.graph:
        operands = list(filter(None, node.inputs))
        if node.op_type == "If":
            _take_branch(model.graph, node, known)
            continue
        if is_mixer(node):
            width = mixed_width(node.op_type, node.attributes.get_int)
            types[node.outputs[0]] = ir.DataType.FLOAT, (*types[operand(node)][1][:-1], width)
            continue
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
            shape = list(types[inputs.main][1])
            raise NotFusable(f"it does not run on {shape}: {error}", node.outputs[0]) from error
        for value, result in zip(node.outputs, results, strict=False):
            known[value] = np.asarray(result)
            types[value] = _type_of(known[value])
    return types, known


def _take_branch(graph: ir.Graph, node: ir.Node, known: dict[ir.Value, Array]) -> None:
    condition = operand(node)
    if condition not in known:
        raise NotFusable("it branches on a hidden state", condition)
    branch = node.attributes["then_branch" if known[condition] else "else_branch"].as_graph()
    results, nodes = list(branch.outputs), list(branch)
    branch.outputs.clear()
    branch.remove(nodes)
    node.append(nodes)
    for value, result in zip(node.outputs, results, strict=True):
        replace(value, result)
    for attribute in node.attributes.values():
        for unused in attribute.as_graph().all_nodes():
            unused.resize_inputs(0)
    graph.remove(node, safe=True)
    graph.outputs.append(condition)  # So that it stays computed.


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
