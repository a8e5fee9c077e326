"""A language model's choice of tokens, which is set aside until PackTokens takes it over."""

import onnx_ir as ir

from ..constants import integers
from ..rewriting import made_by, nodes_of, operand, remove_unused, replace


def lift_logits_mask(model: ir.Model) -> ir.Value | None:
    """Make a graph that gives logits for the tokens of a mask give them for all. Returns the mask.

    How many are wanted depends on the data, and the passes need a shape for every value.
    """
    for choice in nodes_of(model.graph, "Compress"):
        states, flags = (made_by(value, "Reshape") for value in choice.inputs)
        if not (states and flags and choice.attributes.get_int("axis") == 0):
            continue
        cast = made_by(operand(flags), "Cast")
        is_flat = [len(integers(operand(node, 1)) or ()) for node in (states, flags)] == [2, 1]
        if is_flat and cast and operand(cast).is_graph_input() and len(model.graph.outputs) == 1:
            mask = operand(cast)
            replace(choice.outputs[0], operand(states))
            remove_unused(model)
            return mask
    return None
