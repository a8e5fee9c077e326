"""What the costs need to know of the fused nodes, and a profile does not say."""

import onnx_ir as ir

from onnxruntime_ep_amx import _native
from onnxruntime_ep_amx.graph_passes.operators import layers_of, optional
from onnxruntime_ep_amx.tools.inspection.costs import AttentionMask, Layer


def down_weights(graph: ir.Graph) -> dict[int, tuple[int, int, str]]:
    """Each MLP's last matrix, by its size in bytes, which is all that a profile says of it."""
    downs = [optional(node, "down") for node in _nodes(graph, "Mlp", "GatedMlp")]
    downs += [layer["down"] for node in _nodes(graph, "Layers") for layer in layers_of(node)]
    tensors = (down.const_value for down in downs if down and down.const_value is not None)
    return {tensor.nbytes: _native.describe_weights(tensor.numpy()) for tensor in tensors}


def attention_masks(graph: ir.Graph) -> dict[str, AttentionMask]:
    """By the name of each Attention node."""
    return {
        str(node.name): AttentionMask(_is_causal(graph), node.attributes.get_int("window"))
        for node in _nodes(graph, "Attention")
    }


def stacks(graph: ir.Graph) -> dict[str, list[Layer]]:
    """By the name of each Layers node."""
    return {
        str(node.name): [
            _layer(node, inputs, AttentionMask(_is_causal(graph), window))
            for inputs, window in zip(
                layers_of(node), node.attributes["windows"].as_ints(), strict=True
            )
        ]
        for node in _nodes(graph, "Layers")
    }


def _layer(node: ir.Node, inputs: dict[str, ir.Value], mask: AttentionMask) -> Layer:
    heads, kv_heads, size = (node.attributes[x].as_int() for x in ("heads", "kv_heads", "head_dim"))
    (up_columns, hidden), (_, width) = _shape(inputs["up"]), _shape(inputs["down"])
    mlp_matrices = 3 if up_columns >= 2 * width else 2
    mlp = hidden * mlp_matrices * width
    if "projection" in inputs:
        return _recurrent_layer(node, inputs, mask, mlp)
    per_query = hidden * heads * size * (3 if "gate" in inputs else 2) + mlp
    return Layer(mask, heads * size, hidden * 2 * kv_heads * size, per_query)


def _recurrent_layer(
    node: ir.Node, inputs: dict[str, ir.Value], mask: AttentionMask, mlp: int
) -> Layer:
    """A delta rule reads its matrices for a token's key and for its query, and updates them."""
    (_, hidden), (_, mixed) = _shape(inputs["projection"]), _shape(inputs["output"])
    names = ("key_heads", "key_dim", "value_heads")
    key_heads, key_dim, value_heads = (node.attributes.get_int(name, 0) for name in names)
    projected = 2 * (key_heads * key_dim + value_heads + mixed) if key_dim else 3 * mixed
    return Layer(mask, 0, hidden * projected + 3 * key_dim * mixed, hidden * mixed + mlp)


def _shape(packed: ir.Value) -> tuple[int, int]:
    tensor = packed.const_value
    return (0, 0) if tensor is None else _native.describe_weights(tensor.numpy())[:2]


def _is_causal(graph: ir.Graph) -> bool:
    return all(node.attributes.get_int("causal", 1) for node in _nodes(graph, "PackTokens"))


def _nodes(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [n for n in graph.all_nodes() if n.domain == _native.DOMAIN and n.op_type in op_types]
