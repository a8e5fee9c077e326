"""The recurrent mixers, which our exports call as functions, become the operators of their names.

That comes before all else, as their bodies would be inlined, and a loop is not understood.
"""

import onnx_ir as ir

from ..constants import add_vector
from ..operators import OPSET, RECURRENT, add_operator
from ..rewriting import DOMAIN, PADDED, nodes_of, operand, replace

FUNCTIONS = f"{DOMAIN}.standard"


def recognise_mixers(model: ir.Model) -> None:
    graph = model.graph
    for call in nodes_of(graph, *RECURRENT, domain=FUNCTIONS):
        # The weights follow x and the mask, whose place the plan will take.
        names = enumerate(RECURRENT[call.op_type], 2)
        weights = {name: add_vector(graph, name, operand(call, index)) for index, name in names}
        arguments = {name: attribute.value for name, attribute in call.attributes.items()}
        arguments.update(weights)
        mixer = add_operator(call, call.op_type, PADDED, x=operand(call), **arguments)
        replace(call.outputs[0], mixer.outputs[0])
        graph.remove(call, safe=True)
        model.functions.pop(call.op_identifier(), None)
        model.opset_imports[PADDED] = OPSET
    model.opset_imports.pop(FUNCTIONS, None)


def is_mixer(node: ir.Node) -> bool:
    return node.domain == PADDED and node.op_type in RECURRENT
