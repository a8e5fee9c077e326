"""What every pass shares: applying rules, walking a graph, and refusing it."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleSet

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.messages import AmxError

DOMAIN: str = _native.DOMAIN
# Between recognition and unpadding, our operators are in this domain. They then take
# [batch, length, channels] and plain matrices, and lack the inputs that PackTokens gives.
PADDED = f"{DOMAIN}.padded"
CONTRIB = "com.microsoft"  # ONNX Runtime's own operators.

ELEMENTWISE = {
    *("Abs", "Add", "Cast", "Celu", "Clip", "Cos", "Div", "Elu", "Erf", "Exp", "Gelu"),
    *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Log", "Max", "Min", "Mish", "Mul"),
    *("Neg", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid", "Sin", "Softplus"),
    *("Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh", "Where"),
}

# The rewriter makes up, at run time, the `op` that a pattern is written with and its values.
Matcher = Any
Pattern = Any


class Builder(Protocol):
    """The `op` that a replacement is written with."""

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]: ...


Rule = tuple[Callable[..., Pattern], Callable[..., ir.Value | None]]


class NotFusable(AmxError):
    """The graph computes something that the fused operators do not."""

    def __init__(self, reason: str, where: ir.Value | None = None) -> None:
        place = f" (at {describe(where)})" if where else ""
        self.reason = reason
        super().__init__(f"Cannot fuse this graph: {reason}{place}")


def rewrite(model: ir.Model, *rules: Rule, commute: bool = False) -> int:
    """Apply (pattern, replacement) pairs. A replacement that returns None leaves its match."""
    # Masks and rotary tables serve many layers, so matched nodes go only once they are unused.
    compiled = [RewriteRule(pattern, replace, remove_nodes=False) for pattern, replace in rules]
    return RewriteRuleSet(compiled, commute=commute).apply_to_model(model)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the users of `old`, and its name if that is an output of the graph."""
    new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
    for user, index in tuple(old.uses()):
        if user is not new.producer():
            user.replace_input_with(index, new)
    if old.is_graph_output():
        assert old.graph is not None
        outputs = old.graph.outputs
        for index, output in enumerate(outputs):
            if output is old:
                outputs[index] = new
        old.name, new.name = new.name, old.name


def remove_unused(model: ir.Model) -> None:
    # The pass leaves the branches of a dead If attached, and so keeps all that they read.
    graph = model.graph
    if inner := [node for node in graph.all_nodes() if node.graph is not graph]:
        live = ancestors(graph.outputs)
        for node in inner:
            if live.isdisjoint(node.outputs):
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
    RemoveUnusedNodesPass()(model)


def made_by(value: ir.Value | None, op_type: str, domain: str = "") -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and (node.domain, node.op_type) == (domain, op_type) else None


def nodes_of(graph: ir.Graph, *op_types: str, domain: str = "") -> list[ir.Node]:
    return [node for node in graph if node.domain == domain and node.op_type in op_types]


def sole_user(value: ir.Value) -> ir.Node | None:
    """The node that reads `value`, if nothing else does."""
    users = value.consumers()
    return users[0] if len(users) == 1 and not value.is_graph_output() else None


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The operands of a commutative node."""
    yield operand(node, 0), operand(node, 1)
    yield operand(node, 1), operand(node, 0)


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def given(node: ir.Node, index: int) -> ir.Value | None:
    """An optional operand."""
    return node.inputs[index] if index < len(node.inputs) else None


def ancestors(values: Iterable[ir.Value], stop_at: Collection[ir.Value] = ()) -> set[ir.Value]:
    """`values` and all that they are computed from, looking no further back than `stop_at`."""
    found: set[ir.Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            if value not in stop_at and (node := value.producer()):
                pending += filter(None, node.inputs)
                for attribute in node.attributes.values():
                    if attribute.type == ir.AttributeType.GRAPH:
                        pending += list(attribute.as_graph().outputs)
    return found


def describe(value: ir.Value) -> str:
    node = value.producer()
    return f"the {node.op_type} that makes `{value.name}`" if node else f"`{value.name}`"


def attributes_of(value: ir.Value) -> Any:
    node = value.producer()
    assert node is not None
    return node.attributes
