"""Graphs as other exporters write them, and a float32 interpreter for fused ones."""

import warnings
from unittest import mock

import numpy as np
import onnxscript
import torch

from onnxruntime_ep_amx.graph_passes import fuse, pipeline
from onnxruntime_ep_amx.graph_passes.reference import BODIES
from onnxruntime_ep_amx.graph_passes.rewriting import DOMAIN
from tests.support.reference import padded, random_rows


def torch_export(model, path, *, opset=20, rows=2, position_ids=False, dynamic=True, **options):
    """`torch.onnx.export`, as a user would call it."""
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.use_cache = False
    inputs = {k: torch.tensor(v) for k, v in padded(random_rows([7, 5][:rows])).items()}
    if position_ids:
        inputs["position_ids"] = torch.arange(7).repeat(rows, 1)
    axes = {0: "batch", 1: "length"} if rows > 1 else {1: "length"}
    if dynamic:
        key = "dynamic_shapes" if options.get("dynamo", True) else "dynamic_axes"
        options[key] = dict.fromkeys(inputs, axes)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (), path, kwargs=inputs, opset_version=opset, verbose=False, **options
        )
    return path


def fuse_unpacked(model, **options):
    """Every pass but the packing of weights, which the reference bodies take plain."""
    with mock.patch.object(pipeline, "pack_weights"):
        return fuse(model, **options)


def run_reference(op_type, inputs, attributes):
    results = BODIES[op_type](*inputs, **attributes)
    return [_array(result) for result in (results if isinstance(results, tuple) else [results])]


def interpret(model, feeds):
    """The outputs of a graph from `fuse_unpacked`, by the reference bodies."""
    graph = model.graph
    values = {value: value.const_value.numpy() for value in graph.initializers.values()}
    values |= {None: None} | {value: feeds[value.name] for value in graph.inputs}
    for node in graph:
        inputs = [values[value] for value in node.inputs]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        if node.domain == DOMAIN:
            results = run_reference(node.op_type, inputs, attributes)
        else:
            if node.op_type == "Gather" and node.inputs[0].is_initializer():
                inputs[0] = inputs[0].astype(np.float32)  # onnxscript cannot feed bfloat16.
            results = [_array(getattr(onnxscript.opset23, node.op_type)(*inputs, **attributes))]
        values.update(zip(node.outputs, results, strict=True))
    return [values[value] for value in graph.outputs]


def _array(result):
    return np.asarray(getattr(result, "value", result))


def outline(model):
    """A fused graph but for its names and weights."""
    return [
        (
            node.op_type,
            [value and value.producer() and value.producer().op_type for value in node.inputs],
            {name: a.value for name, a in node.attributes.items() if a.type != a.type.FLOAT},
        )
        for node in model.graph
    ]
