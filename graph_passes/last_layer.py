"""When only pooled tokens leave the model, the last layer needs the others just for K and V."""

import onnx_ir as ir

from .rewriting import insert, made_by, operand


def pool_last_layer(model: ir.Model) -> None:
    for gather in model.graph:
        if gather.op_type != "Gather" or not made_by(rows := operand(gather, 1), "PackTokens"):
            continue
        layer = [gather]
        for op_type in ("GatedMlp", "Linear", "Attention", "QkvProjection"):
            x = operand(layer[-1])
            if not (node := made_by(x, op_type)) or len(x.uses()) != 1:
                break
            layer.append(node)
        else:
            _, mlp, linear, attention, projection = layer
            for node, query_rows in ((projection, 7), (attention, 3)):
                node.resize_inputs(query_rows + 1)
                node.replace_input_with(query_rows, rows)
            if len(linear.inputs) > 3:
                residual = insert(linear, "Gather", operand(linear, 3), rows, domain="")
                linear.replace_input_with(3, residual)
            ir.convenience.replace_nodes_and_values(
                model.graph, gather, [gather], [], gather.outputs, mlp.outputs
            )
