"""Running part of a graph, to recognise it by what it computes rather than by how it is spelled."""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from .constants import Array, reader
from .inputs import Feeds, Inputs
from .rewriting import NotFusable, ancestors

# Smaller constants go into the model, where ONNX Runtime wants its shapes and axes.
FEED_FROM_ELEMENTS = 1024


def compile_part(
    graph: ir.Graph, outputs: Sequence[ir.Value], given: Collection[ir.Value] = ()
) -> Callable[[Feeds], list[Array]]:
    """A function that computes `outputs` from the graph's inputs and the values `given`."""
    needed = ancestors(outputs, stop_at=given)
    fed = [value for value in needed if value in given or value.is_graph_input()]
    constants = {value: value.const_value for value in needed if value.const_value is not None}
    # Weights are fed where they lie, so that they are neither copied nor limited to 2 GB.
    weights = {v: t for v, t in constants.items() if t.size >= FEED_FROM_ELEMENTS}
    nodes = [n for n in graph if any(v in needed and v not in given for v in n.outputs)]
    part = onnx.helper.make_graph(
        [ir.to_proto(node) for node in nodes],
        "part",
        [onnx.helper.make_tensor_value_info(str(v.name), v.dtype, None) for v in (*fed, *weights)],  # type: ignore[arg-type]
        [onnx.ValueInfoProto(name=value.name) for value in dict.fromkeys(outputs)],
        [
            onnx.numpy_helper.from_array(tensor.numpy(), value.name)
            for value, tensor in constants.items()
            if value not in weights
        ],
    )
    opsets = [onnx.helper.make_opsetid("", graph.opset_imports[""])]
    model = onnx.helper.make_model(part, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    # The default order would run every weight's Cast first, and hold all the results at once.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    open_session = functools.cache(lambda: ort.InferenceSession(model.SerializeToString(), options))

    def run(feeds: Feeds) -> list[Array]:
        arrays = {v: feeds[v] for v in fed} | {v: reader(v)() for v in weights}
        arrays = {value: np.ascontiguousarray(array) for value, array in arrays.items()}
        wrap = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
        try:
            tensors = {v.name: wrap(array, int(v.dtype or 0)) for v, array in arrays.items()}
            results: list[Array] = open_session().run([value.name for value in outputs], tensors)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise NotFusable(f"ONNX Runtime cannot run it: {error}", outputs[0]) from error
        return results

    return run


class Probe:
    """Evaluates the weight-free parts of one graph: masks, rotary tables, bounds and scales."""

    def __init__(self, graph: ir.Graph, inputs: Inputs, max_length: int) -> None:
        self.graph, self.inputs, self.max_length = graph, inputs, max_length
        self.constant = functools.cache(self._constant)

    def is_weight_free(self, value: ir.Value) -> bool:
        """Whether `value` is computed without the embedded tokens."""
        pending, seen = [value], set()
        while pending:
            node = pending.pop().producer()
            if node is self.inputs.embedding or (node and node.domain):
                return False
            if node and node not in seen:
                seen.add(node)
                pending += filter(None, node.inputs)
        return True

    def _constant(self, value: ir.Value) -> float | None:
        """The number that `value` holds for short and long inputs alike, if there is one."""
        if value.const_value is not None:
            results = [value.const_value.numpy()]
        elif (value.shape and np.prod(value.shape.numpy()) != 1) or not self.is_weight_free(value):
            return None
        else:
            run = compile_part(self.graph, [value])
            results = [run(feeds)[0] for feeds in self.inputs.probe_batches(self.max_length)]
        same = all(result.size == 1 and result == results[0] for result in results)
        return float(results[0].item()) if same else None
