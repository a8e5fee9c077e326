"""Layers that follow each other become one node, whose kernels need not meet between them."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ..constants import dims
from ..operators import LAYER_INPUTS, RECURRENT, add_operator, optional, required, update
from ..rewriting import DOMAIN, either_order, made_by, nodes_of, operand, replace, sole_user

Operands = dict[str, ir.Value | None]

_NORMS = ("LayerNorm", "RmsNorm")
_OF_ATTENTION = ("heads", "kv_heads", "head_dim", "scale", "padding_sees_keys", "keyless")
_RELATIVE = ("buckets", "bucket_bias", "bucket_keys", "bucket_queries")


@dataclass
class _Stretch:
    """Nodes that take the residual stream from `x` to `y`."""

    x: ir.Value
    y: ir.Value
    nodes: list[ir.Node]
    # Those attributes and inputs of Layers that these nodes settle, for all of its layers.
    settings: dict[str, Any]
    operands: Operands = field(default_factory=dict)
    window: int = 0

    def takes(self, settings: dict[str, Any]) -> bool:
        """Adds the settings, unless one contradicts its own."""
        agrees = all(self.settings.get(name, it) == it for name, it in settings.items())
        if agrees:
            self.settings |= settings
        return agrees

    def is_sealed(self) -> bool:
        """Whether nothing else reads what lies between x and y."""
        inner = (value for node in self.nodes for value in node.outputs if value is not self.y)
        return all(_is_read_only_by(value, self.nodes) for value in inner)


def stack_layers(model: ir.Model) -> None:
    """A layer of any other build keeps a node for each of its parts."""
    mixers = nodes_of(model.graph, "Attention", *RECURRENT, domain=DOMAIN)
    layers = [layer for node in mixers if (layer := _match_layer(node))]
    stacks: list[tuple[_Stretch, list[_Stretch]]] = []
    for layer in layers:
        if not stacks or not _extends(stacks[-1][0], layer):
            stacks.append((_Stretch(layer.x, layer.y, [], dict(layer.settings)), []))
        whole, members = stacks[-1]
        whole.y, whole.nodes = layer.y, whole.nodes + layer.nodes
        members.append(layer)
    stacks = [(whole, members) for whole, members in stacks if "heads" in whole.settings]
    taken = {node for layer in layers for node in layer.nodes}
    # From the last, so that each still finds its input.
    for whole, members in reversed(stacks):
        _take_final_norm(whole, taken)
        _replace(whole, members)


def _extends(stack: _Stretch, layer: _Stretch) -> bool:
    follows = layer.x is stack.y and _is_read_only_by(stack.y, layer.nodes)
    return follows and "query_rows" not in stack.settings and stack.takes(layer.settings)


def _match_layer(node: ir.Node) -> _Stretch | None:
    mixer = _match_attention(node) if node.op_type == "Attention" else _match_recurrence(node)
    output = _sole_operator(mixer.y, "Linear") if mixer else None
    first = _match_half(output, "attention") if output and not _activates(output) else None
    mlp = _mlp_after(first.y) if first else None
    if not mixer or not output or not first or not mlp:
        return None
    second = _match_half(mlp, "mlp")
    if not second or not _take_norm(second, mlp, "mlp") or second.x is not first.y:
        return None

    settings = {"plan": required(node, "plan"), "activation": _attribute(mlp, "activation")}
    nodes = [*mixer.nodes, *first.nodes, *second.nodes]
    operands = mixer.operands | first.operands | second.operands
    layer = _Stretch(first.x, second.y, nodes, settings, operands, mixer.window)
    if rows := mixer.settings.get("query_rows"):
        if not (gather := _picking(layer.x, rows)):
            return None
        layer.x, layer.nodes = operand(gather), [gather, *nodes]
    if not all(layer.takes(part.settings) for part in (mixer, first, second)):
        return None
    if not _take_norm(layer, mixer.nodes[0], "attention") or not layer.is_sealed():
        return None

    layer.operands |= {name: optional(mlp, name) for name in ("up", "up_bias", "down", "down_bias")}
    layer.operands |= _gemm_operands(output, "output")
    return layer


def _match_attention(attention: ir.Node) -> _Stretch | None:
    """From the input of its projection to that of the output's."""
    qkv = made_by(required(attention, "q"), "QkvProjection", DOMAIN)
    if not qkv or required(attention, "kv") is not qkv.outputs[1]:
        return None
    rows = optional(attention, "query_rows")
    settings = {name: _attribute(attention, name) for name in _OF_ATTENTION}
    settings |= _present(epsilon=_attribute(qkv, "epsilon"), query_rows=rows)
    operands = {name: optional(attention, name) for name in _RELATIVE}
    operands |= {name: optional(qkv, name) for name in ("q_gain", "k_gain", "rotary")}
    operands |= _gemm_operands(qkv, "qkv")
    window = attention.attributes.get_int("window", 0)
    x, y = required(qkv, "x"), attention.outputs[0]
    mixer = _Stretch(x, y, [qkv, attention], settings, operands, window)
    if not optional(qkv, "gain"):
        _take_gate(mixer, rows)
    return mixer


def _take_gate(mixer: _Stretch, rows: ir.Value | None) -> None:
    """The sigmoid of another GEMM on attention's input may multiply its result."""
    product = sole_user(mixer.y)
    if not product or product.op_type != "Mul":
        return
    factor = next(other for own, other in either_order(product) if own is mixer.y)
    sigmoid = made_by(factor, "Sigmoid") if factor.shape == mixer.y.shape else None
    gate = _plain_gemm(operand(sigmoid)) if sigmoid else None
    if not sigmoid or not gate:
        return
    gather = _picking(required(gate, "x"), rows) if rows else None
    if operand(gather or gate) is mixer.x:
        mixer.y = product.outputs[0]
        mixer.nodes += [*filter(None, [gather]), gate, sigmoid, product]
        mixer.operands |= _gemm_operands(gate, "gate")


def _match_recurrence(node: ir.Node) -> _Stretch | None:
    projection = _plain_gemm(required(node, "x"))
    if not projection or optional(projection, "bias"):
        return None
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    settings["recurrence"] = node.op_type
    operands: Operands = {"projection": required(projection, "weights")}
    for name in RECURRENT[node.op_type]:
        operands["head_gain" if name == "gain" else name] = required(node, name)
    x, y = required(projection, "x"), node.outputs[0]
    mixer = _Stretch(x, y, [projection, node], settings, operands)
    # In a last layer, only the pooled tokens may go on.
    if (gather := sole_user(y)) and gather.op_type == "Gather":
        if operand(gather) is not y or gather.attributes.get_int("axis", 0) != 0:
            return None
        mixer.y, mixer.nodes = gather.outputs[0], [*mixer.nodes, gather]
        settings["query_rows"] = operand(gather, 1)
    return mixer


def _picking(value: ir.Value, rows: ir.Value) -> ir.Node | None:
    gather = made_by(value, "Gather")
    picks = gather and operand(gather, 1) is rows and not gather.attributes.get_int("axis", 0)
    return gather if picks else None


def _plain_gemm(value: ir.Value) -> ir.Node | None:
    linear = made_by(value, "Linear", DOMAIN)
    return (
        linear if linear and not _activates(linear) and not optional(linear, "residual") else None
    )


def _activates(linear: ir.Node) -> bool:
    return linear.attributes.get_string("activation", "none") != "none"


def _gemm_operands(node: ir.Node, name: str) -> Operands:
    return {name: required(node, "weights"), f"{name}_bias": optional(node, "bias")}


def _mlp_after(x: ir.Value) -> ir.Node | None:
    normed = (node.outputs[0] for node in x.consumers() if node.op_type in _NORMS)
    readers = (node for value in (x, *normed) for node in value.consumers())
    return next((node for node in readers if (node.domain, node.op_type) == (DOMAIN, "Mlp")), None)


def _match_half(last: ir.Node, half: str) -> _Stretch | None:
    """From the residual that the GEMM's result is added to, perhaps after a norm, to that sum."""
    result = last.outputs[0]
    if residual := optional(last, "residual"):
        return _Stretch(residual, result, [last], {})
    norm = _sole_operator(result, "RmsNorm")
    add = sole_user(norm.outputs[0]) if norm else None
    if not norm or not add or add.op_type != "Add":
        return None
    residual = next(other for own, other in either_order(add) if own is norm.outputs[0])
    if dims(result)[-1] == 1:  # The sum would broadcast it.
        return None
    settings = {"epsilon": _attribute(norm, "epsilon")}
    operands: Operands = {f"{half}_result_gain": required(norm, "gain")}
    return _Stretch(residual, add.outputs[0], [last, norm, add], settings, operands)


def _take_norm(stretch: _Stretch, first: ir.Node, half: str) -> bool:
    """Finds how the half's first node reads its residual, `stretch.x`. False if it does not."""
    x = required(first, "x")
    if first.op_type != "Linear" and (gain := optional(first, "gain")):
        stretch.operands[f"{half}_gain"] = gain
        settings = {"epsilon": _attribute(first, "epsilon"), "layer_norm": 0, "post_norm": 0}
        return x is stretch.x and stretch.takes(settings)
    norm, is_residual = x.producer(), x is stretch.x
    if (
        norm
        and (norm.domain == DOMAIN and norm.op_type in _NORMS)
        and (is_residual or required(norm, "x") is stretch.x)
        and _is_read_only_by(x, [first, *stretch.nodes])
        and stretch.takes(_norm_settings(norm) | {"post_norm": int(is_residual)})
    ):
        stretch.x, stretch.nodes = required(norm, "x"), [norm, *stretch.nodes]
        stretch.operands |= _norm_operands(norm, half)
        return True
    return is_residual


def _take_final_norm(stack: _Stretch, taken: set[ir.Node]) -> None:
    norm = _sole_operator(stack.y, *_NORMS)
    if norm and norm not in taken and stack.takes(_norm_settings(norm)):
        stack.y, stack.nodes = norm.outputs[0], [*stack.nodes, norm]
        stack.operands = _norm_operands(norm, "final")


def _replace(stack: _Stretch, layers: list[_Stretch]) -> None:
    places: dict[ir.Value, int] = {}
    given = (layer.operands.get(port.name) for layer in layers for port in LAYER_INPUTS)
    operands = [places.setdefault(value, len(places)) if value else -1 for value in given]
    last = stack.nodes[-1]
    node = add_operator(
        last,
        "Layers",
        x=stack.x,
        tensors=list(places),
        operands=operands,
        windows=[layer.window for layer in layers],
        **stack.settings,
    )
    update(node, **stack.operands)
    replace(stack.y, node.outputs[0])
    assert last.graph is not None
    last.graph.remove(stack.nodes, safe=True)


def _norm_settings(norm: ir.Node) -> dict[str, Any]:
    return {"epsilon": _attribute(norm, "epsilon"), "layer_norm": int(norm.op_type == "LayerNorm")}


def _norm_operands(norm: ir.Node, name: str) -> Operands:
    bias = optional(norm, "bias") if norm.op_type == "LayerNorm" else None
    return {f"{name}_gain": required(norm, "gain"), f"{name}_bias": bias}


def _sole_operator(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = sole_user(value)
    is_ours = node and node.domain == DOMAIN and node.op_type in op_types
    return node if node and is_ours and required(node, "x") is value else None


def _is_read_only_by(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return not value.is_graph_output() and set(value.consumers()) <= set(nodes)


def _attribute(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value if name in node.attributes else None


def _present(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}
