"""Graphs of opsets 11 to 17 are raised to 18, so that each operator has one signature.

ONNX's own converter would need every weight in memory and a schema for every node.
"""

import onnx_ir as ir

from ..building import Before
from ..rewriting import operand, replace

OPSET = 18

REDUCTIONS = tuple(
    f"Reduce{kind}"
    for kind in (
        "L1",
        "L2",
        "LogSum",
        "LogSumExp",
        "Max",
        "Mean",
        "Min",
        "Prod",
        "Sum",
        "SumSquare",
    )
)
# The attributes that have become an operator's second input.
NOW_INPUTS = dict.fromkeys((*REDUCTIONS, "Squeeze", "Unsqueeze"), "axes") | {
    "Split": "split",
    "Dropout": "ratio",
}


def raise_opset(model: ir.Model) -> None:
    opset = model.opset_imports[""]
    if opset >= OPSET:
        return
    for node in list(model.graph.all_nodes()):
        node.version = None
        op = Before(node)
        op.graph = model.graph  # A branch's constants lie in the main graph too.
        if attribute := node.attributes.pop(NOW_INPUTS.get(node.op_type, ""), None):
            node.resize_inputs(2)
            node.replace_input_with(1, op.value(attribute.value))
        if node.op_type == "Split" and len(node.inputs) == 1:
            node.attributes.add(ir.AttrInt64("num_outputs", len(node.outputs)))
        if opset < 13 and node.op_type in ("Softmax", "LogSoftmax", "Hardmax"):
            # These used to work on all axes from `axis` on, as one.
            x, axis = operand(node), node.attributes.get_int("axis", 1)
            if axis != -1:
                flat = getattr(op, node.op_type)(op.Flatten(x, axis=axis))
                replace(node.outputs[0], op.Reshape(flat, op.Shape(x)))
    model.opset_imports[""] = OPSET
