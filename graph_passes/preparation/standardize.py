"""Remove the differences between exporters that do not change what a graph computes."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ..building import Before
from ..rewriting import DOMAIN, NotFusable, remove_unused, replace

NARROW_FLOATS = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
OLDEST_OPSET = 11


def standardize(model: ir.Model) -> None:
    """Leave one graph that computes in float32, with its constants as initializers."""
    common.InlinePass()(model)
    opset = model.opset_imports.get("", 0)
    if opset < OLDEST_OPSET:
        raise NotFusable(f"it has opset {opset}: export it with opset 18 or later")
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            raise NotFusable("it is fused already")
        for value in node.outputs:
            value.shape = None  # What a graph declares may be stale. `shapes` finds the truth.
    common.RemoveInitializersFromInputsPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    common.IdentityEliminationPass()(model)
    remove_unused(model)
    common.TopologicalSortPass()(model)
    common.ClearMetadataAndDocStringPass()(model)
    _widen(model.graph)
    common.NameFixPass()(model)
    merge_duplicates(model)


def merge_duplicates(model: ir.Model) -> None:
    common.DeduplicateInitializersPass(size_limit=8)(model)
    common.CommonSubexpressionEliminationPass()(model)


def _widen(graph: ir.Graph) -> None:
    """Weights and inputs keep their types, behind a Cast."""
    for node in graph.all_nodes():
        if node.op_type == "Cast" and node.attributes.get_int("to") in NARROW_FLOATS:
            node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        if node.attributes.get_int("output_dtype") in NARROW_FLOATS:  # Of DequantizeLinear.
            del node.attributes["output_dtype"]
        fill = node.attributes.get_tensor("value") if node.op_type == "ConstantOfShape" else None
        if fill is not None and fill.dtype in NARROW_FLOATS:
            node.attributes.add(ir.AttrTensor("value", ir.tensor(fill.numpy().astype(np.float32))))
        for value in node.outputs:
            if value.dtype in NARROW_FLOATS:  # A new type, as a clone shares the original's.
                value.type = ir.TensorType(ir.DataType.FLOAT)
    for value in graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
        if tensor.dtype in NARROW_FLOATS and tensor.size == 1:
            value.const_value = ir.tensor(tensor.numpy().astype(np.float32), name=value.name)
            value.dtype = ir.DataType.FLOAT
    for value in (*graph.initializers.values(), *graph.inputs):
        if value.dtype in NARROW_FLOATS:
            wide = Before(graph[0]).Cast(value, to=ir.DataType.FLOAT)
            wide.dtype = ir.DataType.FLOAT
            replace(value, wide)
