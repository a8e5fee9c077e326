"""What every pass shares: applying rules, adding nodes, and refusing a graph."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import onnx_ir as ir
from onnxscript.rewriter.pattern import RewriteRule, RewriteRuleSet

from onnxruntime_ep_amx.messages import AmxError

DOMAIN = "onnxruntime_ep_amx"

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
        super().__init__(f"Cannot fuse this graph: {reason}{place}")


def rewrite(model: ir.Model, *rules: Rule, commute: bool = False) -> int:
    """Apply (pattern, replacement) pairs. A replacement that returns None leaves its match."""
    # Masks and rotary tables serve many layers, so matched nodes go only once they are unused.
    compiled = [RewriteRule(pattern, replace, remove_nodes=False) for pattern, replace in rules]
    return RewriteRuleSet(compiled, commute=commute).apply_to_model(model)


def insert(
    before: ir.Node, op_type: str, *inputs: ir.Value | None, domain: str = DOMAIN, **attributes: Any
) -> ir.Value:
    node = ir.node(op_type, inputs, attributes, domain=domain)
    before.prepend(node)
    return node.outputs[0]


def made_by(value: ir.Value | None, op_type: str, domain: str = DOMAIN) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and (node.domain, node.op_type) == (domain, op_type) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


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
    return found


def describe(value: ir.Value) -> str:
    node = value.producer()
    return f"the {node.op_type} that makes `{value.name}`" if node else f"`{value.name}`"


def attributes_of(value: ir.Value) -> Any:
    node = value.producer()
    assert node is not None
    return node.attributes
