"""A decoder that takes a key-value cache becomes the graph that it is when that cache is empty."""

import numpy as np
import onnx_ir as ir

from onnxruntime_ep_amx.stored.onnx_files import cache_of

from ..building import Before
from ..recognition.scores import HIDDEN
from ..rewriting import CONTRIB, NotFusable, given, nodes_of, operand, remove_unused, replace


def remove_cache(model: ir.Model) -> bool:
    """Returns whether there was one."""
    graph = model.graph
    past, present = cache_of(graph)
    if not past and not present:
        return False
    for value in present:
        graph.outputs.remove(value)
    for value in past:
        _empty(value, like=next(x for x in graph.inputs if x not in past))
        graph.inputs.remove(value)
    _level_masks(graph)
    remove_unused(model)
    return True


def _empty(past: ir.Value, like: ir.Value) -> None:
    assert past.shape is not None
    if past.shape.is_static(2):
        raise NotFusable("its key-value cache has a fixed length", past)
    for user, index in tuple(past.uses()):
        if user.op_type == "Concat" and len(user.inputs) == 2:
            replace(user.outputs[0], operand(user, 1 - index))
        elif user.op_type == "Cast":  # An fp16 graph that kept its inputs' types.
            user.outputs[0].shape = past.shape
            _empty(user.outputs[0], like)
        elif user.op_type.endswith("Attention"):
            user.replace_input_with(index, None)
        elif user.op_type == "Shape":
            op = Before(user)
            _, heads, _, channels = (size if isinstance(size, int) else 1 for size in past.shape)
            shape = op.Concat(op.Gather(op.Shape(like), [0]), [heads, 0, channels], axis=0)
            user.replace_input_with(index, op.ConstantOfShape(shape))
        else:
            raise NotFusable(f"its key-value cache passes through a {user.op_type}", past)


def _level_masks(graph: ir.Graph) -> None:
    """The genai builder adds up two masks, so a key that both hide is lower than the others.

    Only padding before a row's first token, which sees no key, can tell.
    """
    levelled: dict[ir.Value, ir.Value] = {}
    for node in nodes_of(graph, "MultiHeadAttention", domain=CONTRIB):
        if bias := given(node, 5):
            if bias not in levelled:
                op = Before(node)
                wide = op.Cast(bias, to=ir.DataType.FLOAT)
                levelled[bias] = op.Where(op.Less(wide, HIDDEN), np.finfo(np.float32).min, wide)
            node.replace_input_with(5, levelled[bias])
