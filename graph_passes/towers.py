"""A transformer inside a larger graph is cut out, to be fused by itself, and is put back.

CLIP has two such towers, and GLiNER has one before its LSTM. Shapes are not known yet, so a tower's
end is guessed from the kinds of its nodes. Any cut is sound, as the rest keeps all that it needs.
"""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common

from .constants import integers
from .preparation.opset import REDUCTIONS
from .rewriting import ELEMENTWISE, ancestors, given, remove_unused, replace

# With constants for its other operands, such a node still belongs to the tower that it reads.
_CONTINUING = {*ELEMENTWISE, "DequantizeLinear", "Gather", "Gemm", "MatMul", "QuantizeLinear"}


class Tower(NamedTuple):
    inputs: list[ir.Value]
    outputs: list[ir.Value]


class _Origin(NamedTuple):
    """What a value is computed from. Lending a shape counts only for `inputs`."""

    inputs: frozenset[ir.Value] = frozenset()
    from_input: bool = False
    from_matrix: bool = False
    after_attention: bool = False

    @property
    def is_hidden_state(self) -> bool:
        return self.from_input and self.from_matrix


def find_towers(graph: ir.Graph) -> list[Tower]:
    """One for each set of inputs that is attended to first. The graph is standardized."""
    origins, first_attentions = _trace_origins(graph)
    starts = {origins[value].inputs: value for value in first_attentions}
    return [_tower_from(graph, start, origins) for start in starts.values()]


def cut_out(model: ir.Model, tower: Tower) -> ir.Model:
    """A copy of the tower alone."""
    part = model.clone()
    graph = part.graph
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs.clear()
    for value in tower.outputs:
        graph.outputs.append(output := values[str(value.name)])
        output.type = ir.TensorType(ir.DataType.FLOAT)
    remove_unused(part)
    graph.inputs.clear()
    graph.inputs.extend(values[str(value.name)] for value in tower.inputs)
    return part


def put_back(model: ir.Model, tower: Tower, fused: ir.Model) -> None:
    """Moves the nodes of `fused` into `model`. The caller removes those that they replace."""
    graph, part, prefix = model.graph, fused.graph, f"{tower.inputs[0].name}/"
    nodes, weights, outputs = list(part), list(part.initializers.values()), list(part.outputs)
    for inner, outer in zip(part.inputs, tower.inputs, strict=True):
        outer.shape = inner.shape
        inner.replace_all_uses_with(outer)
    part.outputs.clear()
    part.initializers.clear()
    part.remove(nodes)
    for value in (*weights, *(value for node in nodes for value in node.outputs)):
        value.name = f"{prefix}{value.name}"
        # ONNX Runtime reuses a buffer wherever two shapes have the same names.
        value.shape = value.shape and ir.Shape([_renamed(size, prefix) for size in value.shape])
    for value in weights:
        graph.register_initializer(value)
    for node in nodes:
        node.name = f"{prefix}{node.name}"
    graph.extend(nodes)
    for old, new in zip(tower.outputs, outputs, strict=True):
        replace(old, new)
    model.opset_imports.update(fused.opset_imports)
    common.NameFixPass()(model)
    graph.sort()


def _renamed(size: int | ir.SymbolicDim, prefix: str) -> int | str | None:
    return size if isinstance(size, int) else size.value and f"{prefix}{size.value}"


def _trace_origins(graph: ir.Graph) -> tuple[dict[ir.Value, _Origin], list[ir.Value]]:
    """Also gives the results of the attentions that follow no other."""
    origins = {value: _Origin(frozenset([value]), from_input=True) for value in graph.inputs}
    for value in graph.initializers.values():
        assert value.shape is not None
        origins[value] = _Origin(from_matrix=sum(size > 1 for size in value.shape.numpy()) > 1)
    first_attentions = []
    for node in graph:
        # An If also reads what its branches do.
        read = [origins[x] for x in ancestors(node.outputs, stop_at=origins) if x in origins]
        has_data = node.op_type not in ("Shape", "Size")
        origin = _Origin(
            frozenset().union(*(each.inputs for each in read)),
            from_input=has_data and any(each.from_input for each in read),
            from_matrix=has_data and any(each.from_matrix for each in read),
            after_attention=any(each.after_attention for each in read),
        )
        attends = node.op_type.endswith(("Softmax", "Attention")) and origin.is_hidden_state
        if attends and not origin.after_attention:
            first_attentions.append(node.outputs[0])
            origin = origin._replace(after_attention=True)
        origins |= dict.fromkeys(node.outputs, origin)
    return origins, first_attentions


def _tower_from(graph: ir.Graph, start: ir.Value, origins: dict[ir.Value, _Origin]) -> Tower:
    """Follows the residual stream. Each sum brings in the half of a layer that it adds."""
    inputs, inside = origins[start].inputs, ancestors([start])
    for node in graph:
        variables = [x for x in node.inputs if x and origins[x].inputs]
        if not origins[node.outputs[0]].inputs <= inputs or not variables:
            continue
        if not all(origins[x].is_hidden_state for x in variables):
            continue
        is_sum = node.op_type == "Add" or node.op_type.startswith("Skip")
        if (is_sum and inside.intersection(variables)) or (
            inside.issuperset(variables) and _continues(node)
        ):
            inside |= ancestors(node.outputs, stop_at=inside)

    def leaves(value: ir.Value) -> bool:
        is_read = any(inside.isdisjoint(user.outputs) for user in value.consumers())
        return origins[value].is_hidden_state and (is_read or value.is_graph_output())

    made = (value for node in graph if inside.intersection(node.outputs) for value in node.outputs)
    return Tower([value for value in graph.inputs if value in inputs], list(filter(leaves, made)))


def _continues(node: ir.Node) -> bool:
    if node.op_type in REDUCTIONS:
        return integers(given(node, 1)) == [-1]
    return node.op_type in _CONTINUING or node.op_type.endswith(("Normalization", "Gelu"))
