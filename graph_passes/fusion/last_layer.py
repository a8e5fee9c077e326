"""When only pooled tokens leave the model, the last layer needs the others just for K and V."""

import onnx_ir as ir

from ..building import Before
from ..operators import required, update
from ..rewriting import DOMAIN, ELEMENTWISE, made_by, nodes_of, operand, remove_unused, replace
from ..unpadding.token_stream import is_shared, token_inputs

TOKENWISE = ("Head", "LayerNorm", "Linear", "Mlp", "RmsNorm")


def pool_last_layer(model: ir.Model) -> None:
    """Move each Gather of the pooled tokens back through the nodes that serve only it."""
    graph = model.graph
    (pack,) = nodes_of(graph, "PackTokens", domain=DOMAIN)
    rows = pack.outputs[3]
    gathers = [node for node in rows.consumers() if node.op_type == "Gather"]
    moved = set(gathers)
    for node in reversed(graph):
        result = node.outputs[0]
        can_move = node.op_type in (TOKENWISE if node.domain else ELEMENTWISE)
        if node.domain and node.op_type == "Attention":
            can_move = bool(made_by(required(node, "q"), "QkvProjection", DOMAIN))
        if not can_move or result.is_graph_output() or is_shared(result):
            continue
        if all(user in moved and user.op_type != "Attention" for user in result.consumers()):
            moved.add(node)

    pooled: dict[ir.Value, ir.Value] = {}
    for node in [node for node in graph if node in moved]:
        if node in gathers:
            if operand(node).producer() in moved:
                replace(node.outputs[0], operand(node))
        elif node.op_type == "Attention":
            projection = required(node, "q").producer()
            assert projection is not None
            update(projection, query_rows=rows)
            update(node, query_rows=rows)
        else:
            for index in token_inputs(node):
                x = operand(node, index)
                if x.producer() not in moved and not is_shared(x):
                    pooled[x] = pooled.get(x) or Before(node).Gather(x, rows)
                    node.replace_input_with(index, pooled[x])
    remove_unused(model)
