"""Casts and reshapes that change nothing would come between the nodes of a pattern."""

import onnx_ir as ir

from ..probing import Probe
from ..rewriting import made_by, nodes_of, operand, remove_unused, replace


def remove_idle_nodes(model: ir.Model, probe: Probe) -> None:
    for node in nodes_of(model.graph, "Cast", "Dropout", "Flatten", "Identity", "Reshape"):
        x, result = operand(node), node.outputs[0]
        if node.op_type in ("Flatten", "Reshape"):
            while x.shape != result.shape and (earlier := made_by(x, "Reshape")):
                x = operand(earlier)
            # A side value will be probed at other sizes, and must stay as it is.
            is_idle = x.shape == result.shape and probe.is_hidden_state(x)
        else:
            is_idle = x.dtype is not None and x.dtype == result.dtype and len(node.inputs) < 3
        # Two of the graph's inputs and outputs cannot be one value.
        is_named = x.producer() is None or x.is_graph_output()
        if is_idle and not (result.is_graph_output() and is_named):
            replace(result, x)
    remove_unused(model)
