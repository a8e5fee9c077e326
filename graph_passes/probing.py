"""Running part of a graph, to recognise it by what it computes rather than by how it is spelled."""

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from .constants import Array, dims, reader
from .inputs import Feeds, Inputs, Text, takes_one_row
from .rewriting import NotFusable, ancestors, operand

# Smaller constants go into the model, where ONNX Runtime wants its shapes and axes.
FEED_FROM_ELEMENTS = 1024

# Every kind of padding, spelled as for `Text.feeds`.
PROBE_ROWS = (
    "1111111111111",
    "1111111100000",
    "0000111111111",
    "0011111111000",
    "1110011111111",
    "1111P1111P111",
    "11111111111PP",
    "1000000000000",
    "0000000000011",
    "M11M11111MM0M",
)


def compile_part(
    graph: ir.Graph, outputs: Sequence[ir.Value], given: Collection[ir.Value] = ()
) -> Callable[[Feeds], list[Array]]:
    """A function that computes `outputs` from the graph's inputs and the values `given`."""
    needed = ancestors(outputs, stop_at=given)
    fed = [value for value in needed if value in given or value in graph.inputs]
    constants = {value: value.const_value for value in needed if value.const_value is not None}
    # Weights are fed where they lie, so that they are neither copied nor limited to 2 GB.
    large = {v: t for v, t in constants.items() if t.size >= FEED_FROM_ELEMENTS}
    weights = {v: t for v, t in large.items() if t.dtype.bitwidth >= 8}  # numpy packs no nibbles.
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
    domains = {"", *(node.domain for node in nodes)}
    opsets = [onnx.helper.make_opsetid(domain, graph.opset_imports[domain]) for domain in domains]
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
        arrays = {value: np.asarray(array, order="C") for value, array in arrays.items()}
        wrap = ort.OrtValue.ortvalue_from_numpy_with_onnx_type
        try:
            tensors = {v.name: wrap(array, int(v.dtype or 0)) for v, array in arrays.items()}
            results: list[Array] = open_session().run([value.name for value in outputs], tensors)
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise NotFusable(f"ONNX Runtime cannot run it: {error}", outputs[0]) from error
        return results

    return run


class Probe:
    """Evaluates the side values of one graph: masks, positions, rotary tables and scales.

    A hidden state is computed from the embedded tokens, or from the image. Any other value is a
    side value. `batch` and `length` are those of the sample that `dims` describes. `logits_mask` is
    the input that says for which tokens a language model is to give logits. `computes_padding`
    says whether the fused graph may have to give results for places that are not attended, and
    `has_fallback` whether it may refuse a run that the original takes.
    """

    def __init__(
        self,
        graph: ir.Graph,
        inputs: Inputs,
        batch: int,
        length: int,
        max_length: int,
        logits_mask: ir.Value | None = None,
    ) -> None:
        self.graph, self.inputs, self.logits_mask = graph, inputs, logits_mask
        self.batch, self.length, self.max_length = batch, length, max_length
        self.computes_padding = self.has_fallback = False
        self.constant = functools.cache(self._constant)

    def is_hidden_state(self, value: ir.Value) -> bool:
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            node = value.producer()
            if value is self.inputs.first_state or (node and node.domain):
                return True
            is_input_size = node and node.op_type == "Shape" and operand(node).is_graph_input()
            if node and node not in seen and not is_input_size:
                seen.add(node)
                pending += filter(None, node.inputs)
        return False

    def is_per_token(self, value: ir.Value) -> bool:
        """Whether `value` is [batch, length, channels]."""
        return value.shape is not None and dims(value)[:-1] == (self.batch, self.length)

    def is_per_row(self, value: ir.Value) -> bool:
        """Whether `value` is [batch, channels]."""
        return value.shape is not None and dims(value)[:-1] == (self.batch,)

    def batches(self, long: int | None = None) -> list[Feeds]:
        """Every kind of padding, and then one row of up to `long` tokens."""
        if not isinstance(self.inputs, Text):
            return [self.inputs.feeds(*["1"] * self.batch)]
        rows = [row[: self.max_length] for row in PROBE_ROWS if "1" in row[: self.max_length]]
        groups = [[row] for row in rows] if takes_one_row(self.inputs) else [rows]
        if long:
            groups.append(["1" * min(long, self.max_length)])
        return [self.inputs.feeds(*group) for group in groups]

    def attended(self, feeds: Feeds) -> Array:
        if isinstance(self.inputs, Text):
            mask = self.inputs.mask
            return feeds[mask] != 0 if mask else np.ones(feeds[self.inputs.ids].shape, bool)
        return np.ones((len(feeds[self.inputs.pixels]), self.length), bool)

    def computed(self, feeds: Feeds) -> Array:
        """The places at which a side value matters."""
        return self.attended(feeds) | self.computes_padding

    def unscaled(self, value: ir.Value) -> tuple[ir.Value, float]:
        """`value` as another value times a number."""
        node = value.producer()
        if node and node.op_type in ("Mul", "Div"):
            for index in (1, 0) if node.op_type == "Mul" else (1,):
                other = operand(node, 1 - index)
                if other.shape == value.shape and (number := self.constant(operand(node, index))):
                    inner, factor = self.unscaled(other)
                    return inner, factor * number if node.op_type == "Mul" else factor / number
        return value, 1.0

    def _constant(self, value: ir.Value) -> float | None:
        """The number that `value` holds for short and long inputs alike, if there is one."""
        if value.const_value is not None:
            results = [value.const_value.numpy()]
        elif (value.shape and np.prod(dims(value)) != 1) or self.is_hidden_state(value):
            return None
        else:
            run = compile_part(self.graph, [value])
            results = [run(feeds)[0] for feeds in self.batches(self.max_length)]
        same = all(result.size == 1 and result == results[0] for result in results)
        return float(results[0].item()) if same else None
