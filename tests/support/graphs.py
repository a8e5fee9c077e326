"""Graphs as other exporters write them, and a float32 interpreter for fused ones."""

import warnings
from unittest import mock

import torch

from onnxruntime_ep_amx.graph_passes import fuse, pipeline
from onnxruntime_ep_amx.graph_passes.operators import layers_of
from onnxruntime_ep_amx.graph_passes.probing import compile_part
from onnxruntime_ep_amx.graph_passes.rewriting import DOMAIN, nodes_of
from tests.support.operator_bodies import BODIES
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


def unstacked():
    """Within it, the passes leave a node for each part of a layer, as up to graph version 4."""
    return mock.patch.object(pipeline, "stack_layers")


def stacked_layers(graph):
    """The inputs of each layer, of a graph whose layers are all in one node."""
    assert not nodes_of(graph, "Attention", "Mlp", domain=DOMAIN)
    (node,) = nodes_of(graph, "Layers", domain=DOMAIN)
    return layers_of(node)


def interpret(model, feeds):
    """The outputs of a graph from `fuse_unpacked`, by the reference bodies."""
    graph = model.graph
    values = {value: value.const_value.numpy() for value in graph.initializers.values()}
    values |= {None: None} | {value: feeds[value.name] for value in graph.inputs}
    for node in graph:
        if node.domain == DOMAIN:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            results = BODIES[node.op_type](*(values[value] for value in node.inputs), **attributes)
            results = [r.value for r in (results if isinstance(results, tuple) else [results])]
        elif node.op_type == "Gather" and node.inputs[0].is_initializer():
            # ONNX Runtime cannot return a narrow embedding's bfloat16.
            results = [values[node.inputs[0]][values[node.inputs[1]]]]
        else:
            computed = [value for value in node.inputs if value and not value.is_initializer()]
            results = compile_part(graph, node.outputs, given=computed)(values)
        values.update(zip(node.outputs, results, strict=False))
    return [values[value] for value in graph.outputs]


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
