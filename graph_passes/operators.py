"""The schemas and shape inference of the fused operators, as docs/operators.md describes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx.defs import OpSchema

from .rewriting import DOMAIN

VERSION = 1

Dims = Sequence[int | str | None]
Inference = Callable[["Operands"], Sequence[Dims]]

ELEMENT_TYPES = {
    "float": onnx.TensorProto.FLOAT,
    "int64": onnx.TensorProto.INT64,
    "int32": onnx.TensorProto.INT32,
}

SCHEMAS: list[OpSchema] = []


@functools.cache
def register_schemas() -> None:
    """Let ONNX's checker and shape inference know the operators."""
    for schema in SCHEMAS:
        onnx.defs.register_schema(schema)


class Operands:
    """A node's input shapes and attributes, by name."""

    def __init__(self, context: Any, inputs: Sequence[str]) -> None:
        self._context, self._inputs = context, inputs

    def has(self, name: str) -> bool:
        return bool(self._context.has_input(self._inputs.index(name)))

    def shape(self, name: str) -> Dims:
        tensor = self._context.get_input_type(self._inputs.index(name)).tensor_type
        return [dim.dim_param or dim.dim_value or None for dim in tensor.shape.dim]

    def attribute(self, name: str) -> Any:
        return onnx.helper.get_attribute_value(self._context.get_attribute(name))


def _operator(
    name: str, inputs: str, outputs: str, attributes: str = ""
) -> Callable[[Inference], None]:
    """Each list is of `name:type`, where the type defaults to float and `?` marks an option."""

    def parse(spelled: str) -> list[tuple[str, str, bool]]:
        items = [(item.rstrip("?").partition(":"), item.endswith("?")) for item in spelled.split()]
        return [(name, kind or "float", optional) for (name, _, kind), optional in items]

    def parameters(spelled: str) -> list[OpSchema.FormalParameter]:
        options = OpSchema.FormalParameterOption
        return [
            OpSchema.FormalParameter(
                name,
                f"tensor({kind})",
                param_option=options.Optional if optional else options.Single,
            )
            for name, kind, optional in parse(spelled)
        ]

    def define(shapes: Inference) -> None:
        def infer(context: Any) -> None:
            results = shapes(Operands(context, [name for name, _, _ in parse(inputs)]))
            for index, ((_, kind, _), dims) in enumerate(zip(parse(outputs), results, strict=True)):
                type_proto = onnx.helper.make_tensor_type_proto(ELEMENT_TYPES[kind], dims)
                context.set_output_type(index, type_proto)

        schema = OpSchema(
            name,
            DOMAIN,
            VERSION,
            inputs=parameters(inputs),
            outputs=parameters(outputs),
            attributes=[
                OpSchema.Attribute(
                    name, getattr(OpSchema.AttrType, kind.upper()), required=not optional
                )
                for name, kind, optional in parse(attributes)
            ],
        )
        schema.set_type_and_shape_inference_function(infer)
        SCHEMAS.append(schema)

    return define


@_operator(
    "PackTokens",
    "input_ids:int64 attention_mask:int64 position_ids:int64?",
    "tokens:int64 positions:int64 plan:int32 rows:int64",
    "vocab_size:int max_length:int pooling:string pad_id:int? prefix:ints? layers:int?",
)
def _pack_tokens(node: Operands) -> Sequence[Dims]:
    # ONNX Runtime reuses a buffer wherever two shapes have the same names, so these are new ones.
    ids = node.shape("input_ids")
    rows = ids if node.attribute("pooling") == b"none" else ids[:1]
    return ["packed_tokens"], ["packed_tokens"], ["plan_size"], rows


@_operator("RotaryTable", "positions:int64 frequencies", "rotary")
def _rotary_table(node: Operands) -> Sequence[Dims]:
    (half,) = node.shape("frequencies")
    return [[*node.shape("positions"), 2 * half if isinstance(half, int) else None]]


@_operator(
    "QkvProjection",
    "x gain weights:uint8 rotary bias? q_gain? k_gain? query_rows:int64?",
    "q kv",
    "heads:int kv_heads:int head_dim:int epsilon",
)
def _qkv_projection(node: Operands) -> Sequence[Dims]:
    heads, kv_heads, head_dim = map(node.attribute, ("heads", "kv_heads", "head_dim"))
    tokens = node.shape("x")[0]
    queries = node.shape("query_rows")[0] if node.has("query_rows") else tokens
    return [queries, heads * head_dim], [tokens, 2 * kv_heads * head_dim]


@_operator(
    "Attention",
    "q kv plan:int32 query_rows:int64?",
    "y",
    "heads:int kv_heads:int head_dim:int scale",
)
def _attention(node: Operands) -> Sequence[Dims]:
    return [node.shape("q")]


@_operator("Linear", "x weights:uint8 bias? residual?", "y")
def _linear(node: Operands) -> Sequence[Dims]:
    # The blob is opaque, so only another input can tell the width.
    widths = [node.shape(name)[-1] for name in ("bias", "residual") if node.has(name)]
    return [[node.shape("x")[0], widths[0] if widths else None]]


@_operator("GatedMlp", "x gain gate_up:uint8 down:uint8", "y", "epsilon")
def _gated_mlp(node: Operands) -> Sequence[Dims]:
    return [node.shape("x")]


@_operator("RmsNorm", "x gain", "y", "epsilon")
def _rms_norm(node: Operands) -> Sequence[Dims]:
    return [node.shape("x")]


@_operator("Head", "x weights bias?", "y")
def _head(node: Operands) -> Sequence[Dims]:
    return [[node.shape("x")[0], node.shape("weights")[0]]]


@_operator("UnpackTokens", "x rows:int64", "y")
def _unpack_tokens(node: Operands) -> Sequence[Dims]:
    return [[*node.shape("rows"), node.shape("x")[1]]]
