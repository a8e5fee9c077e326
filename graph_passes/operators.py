"""The fused operators: their inputs by name, and their shapes. The schemas come from C++."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from onnxruntime_ep_amx import _native

from .rewriting import DOMAIN

OPSET = 1  # Of our domain. A graph's own version is in its CheckVersion.
# The recurrent mixers, each with its weights.
RECURRENT = {
    "ShortConvolution": ("taps",),
    "GatedDeltaRule": ("taps", "rates", "step_bias", "gain"),
}

Dims = Sequence[int | str | None]


class Parameter(NamedTuple):
    name: str
    type: str
    optional: bool


class Schema(NamedTuple):
    inputs: list[Parameter]
    outputs: list[Parameter]
    attributes: list[Parameter]

    def position(self, name: str) -> int:
        return [parameter.name for parameter in self.inputs].index(name)


SCHEMAS = {
    name: Schema(*([Parameter(*parameter) for parameter in group] for group in groups))
    for name, *groups in _native.operator_schemas()
}
LAYER_INPUTS = [Parameter(*parameter) for parameter in _native.LAYER_INPUTS]


def add_operator(
    before: ir.Node, op_type: str, domain: str = DOMAIN, outputs: int = 1, **arguments: Any
) -> ir.Node:
    """Insert one of our operators. `arguments` are its inputs and attributes; None is left out."""
    node = ir.node(op_type, [], domain=domain, num_outputs=outputs)
    before.prepend(node)
    update(node, **arguments)
    return node


def update(node: ir.Node, **arguments: Any) -> None:
    """Set inputs and attributes of one of our operators, but for those that are None."""
    schema = SCHEMAS[node.op_type]
    attributes = {parameter.name for parameter in schema.attributes}
    for name, argument in arguments.items():
        if argument is None:
            continue
        if name in attributes:
            node.attributes.add(ir.convenience.convert_attribute(name, argument))
        else:
            values = argument if isinstance(argument, list) else [argument]
            for index, value in enumerate(values, schema.position(name)):
                node.resize_inputs(max(len(node.inputs), index + 1))
                node.replace_input_with(index, value)


def optional(node: ir.Node, name: str) -> ir.Value | None:
    index = SCHEMAS[node.op_type].position(name)
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, name: str) -> ir.Value:
    value = optional(node, name)
    assert value is not None
    return value


def layers_of(node: ir.Node) -> list[dict[str, ir.Value]]:
    """The inputs that each layer of a Layers node has, by name."""
    tensors = node.inputs[SCHEMAS["Layers"].position("tensors") :]
    places = iter(node.attributes["operands"].as_ints())
    return [
        {
            port.name: value
            for port, place in zip(LAYER_INPUTS, places, strict=False)
            if 0 <= place < len(tensors) and (value := tensors[place])
        }
        for _ in node.attributes["windows"].as_ints()
    ]


class Operands:
    """A node's input shapes and attributes, by name, during shape inference."""

    def __init__(self, context: Any, schema: Schema) -> None:
        self._context, self._schema = context, schema

    def has(self, name: str) -> bool:
        return bool(self._context.has_input(self._schema.position(name)))

    def shape(self, name: str) -> Dims:
        tensor = self._context.get_input_type(self._schema.position(name)).tensor_type
        return [dim.dim_param or dim.dim_value or None for dim in tensor.shape.dim]

    def rows(self, name: str) -> int | str | None:
        return next(iter(self.shape(name)), None)

    def width(self, name: str) -> int | str | None:
        return next(reversed(self.shape(name)), None)

    def attribute(self, name: str) -> Any:
        return onnx.helper.get_attribute_value(self._context.get_attribute(name))


def _pack_tokens(node: Operands) -> Sequence[Dims]:
    # ONNX Runtime reuses a buffer wherever two shapes have the same names, so these are new ones.
    tokens, rows = ["packed_tokens"], [node.rows("input_ids")]
    if node.attribute("pooling") == b"none":
        rows.append(node.width("input_ids"))
    elif node.attribute("pooling") == b"marked":
        rows = ["marked_tokens"]
    return tokens, tokens, ["plan_size"], rows, tokens


def _rotary_table(node: Operands) -> Sequence[Dims]:
    half = node.rows("frequencies")
    return [[node.rows("positions"), 2 * half if isinstance(half, int) else None]]


def _qkv_projection(node: Operands) -> Sequence[Dims]:
    heads, kv_heads, head_dim = map(node.attribute, ("heads", "kv_heads", "head_dim"))
    queries = node.rows("query_rows" if node.has("query_rows") else "x")
    return [queries, heads * head_dim], [node.rows("x"), 2 * kv_heads * head_dim]


def _layers(node: Operands) -> Sequence[Dims]:
    return [[node.rows("query_rows" if node.has("query_rows") else "x"), node.width("x")]]


def mixed_width(op_type: str, attribute: Callable[[str], Any]) -> int:
    """That of a recurrent mixer's result."""
    if op_type == "ShortConvolution":
        return int(attribute("channels"))
    return int(attribute("value_heads") * attribute("value_dim"))


def _mixer(op_type: str) -> Callable[[Operands], Sequence[Dims]]:
    return lambda node: [[node.rows("x"), mixed_width(op_type, node.attribute)]]


def _gemm(bias: str) -> Callable[[Operands], Sequence[Dims]]:
    def shapes(node: Operands) -> Sequence[Dims]:
        # Packed weights are opaque, so only another input can tell the width.
        widths = [node.width(name) for name in (bias, "residual") if node.has(name)]
        return [[node.rows("x"), widths[0] if widths else None]]

    return shapes


def _like(name: str) -> Callable[[Operands], Sequence[Dims]]:
    return lambda node: [[node.rows(name), node.width(name)]]


OUTPUT_SHAPES: dict[str, Callable[[Operands], Sequence[Dims]]] = {
    "CheckVersion": _like("x"),
    "PackTokens": _pack_tokens,
    "Embedding": lambda node: [[node.rows("tokens"), None]],
    "RotaryTable": _rotary_table,
    "Layers": _layers,
    "QkvProjection": _qkv_projection,
    "Attention": _like("q"),
    **{name: _mixer(name) for name in RECURRENT},
    "Linear": _gemm("bias"),
    "Mlp": _gemm("down_bias"),
    "GatedMlp": _like("x"),
    "RmsNorm": _like("x"),
    "LayerNorm": _like("x"),
    "Head": lambda node: [[node.rows("x"), node.rows("weights")]],
    "SparseHead": lambda node: [[node.rows("rows"), None]],
    "SumTokens": lambda node: [[node.rows("rows"), node.width("x")]],
    "UnpackTokens": lambda node: [[node.rows("rows"), node.width("rows"), node.width("x")]],
}


@functools.cache
def register_schemas() -> None:
    """Let ONNX's checker and shape inference know the operators."""
    for name, schema in SCHEMAS.items():
        attributes = [
            OpSchema.Attribute(key, getattr(OpSchema.AttrType, kind.upper()), required=not left_out)
            for key, kind, left_out in schema.attributes
        ]
        inputs, outputs = ([*map(_formal, group)] for group in (schema.inputs, schema.outputs))
        any_type = ("any", ["tensor(float)", "tensor(int64)", "tensor(uint8)"], "")
        made = OpSchema(
            name,
            DOMAIN,
            OPSET,
            inputs=inputs,
            outputs=outputs,
            type_constraints=[any_type] if schema.inputs[-1].type == "any" else [],
            attributes=attributes,
        )
        made.set_type_and_shape_inference_function(functools.partial(_infer, name))
        onnx.defs.register_schema(made)


def _formal(parameter: Parameter) -> OpSchema.FormalParameter:
    options = OpSchema.FormalParameterOption
    if parameter.type == "any":
        return OpSchema.FormalParameter(
            parameter.name, "any", param_option=options.Variadic, is_homogeneous=False
        )
    option = options.Optional if parameter.optional else options.Single
    return OpSchema.FormalParameter(
        parameter.name, f"tensor({parameter.type})", param_option=option
    )


def _infer(op_type: str, context: Any) -> None:
    schema = SCHEMAS[op_type]
    shapes = OUTPUT_SHAPES[op_type](Operands(context, schema))
    for index in range(context.get_num_outputs()):
        dtype = ir.DataType[schema.outputs[index].type.upper()]
        context.set_output_type(index, onnx.helper.make_tensor_type_proto(dtype, shapes[index]))
