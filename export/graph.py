"""The standard graph: opset 23, float32, and right in stock ONNX Runtime on any padding."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.architecture import NormPlaces
from onnxruntime_ep_amx.export.attention import Attention
from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.mixers import Mixers
from onnxruntime_ep_amx.export.modules import Modules

OPSET = 23
IR_VERSION = 11  # The one that came with that opset. ONNX Runtime refuses any newer than itself.
INT64 = ir.DataType.INT64


def build_model(
    checkpoint: Checkpoint,
    name: str,
    add_head: Callable[["Transformer", ir.Value], None],
    make_transformer: Callable[[GraphBuilder, Checkpoint], "Transformer"],
) -> ir.Model:
    """Checks the name and shape of every tensor, but reads none of the large ones."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=name)
    transformer = make_transformer(GraphBuilder(graph), checkpoint)
    add_head(transformer, transformer.final_states())
    functions = list(transformer.builder.functions.values())
    for node in itertools.chain(graph, *(function.all_nodes() for function in functions)):
        node.metadata_props.clear()  # The builder's notes would be most of the file.
    return ir.Model(
        graph, ir_version=IR_VERSION, producer_name="onnxruntime-ep-amx", functions=functions
    )


class Transformer:
    """A checkpoint's embeddings and layers, as they are added to a graph."""

    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint) -> None:
        self.builder, self.op, self.modules = builder, builder.op, Modules(builder, checkpoint)
        self.checkpoint, self.model = checkpoint, checkpoint.architecture
        self.names = self.model.names
        self.add_inputs()

    def add_inputs(self) -> None:
        self.words = self.modules.parameter(
            f"{self.names.words}.weight", self.model.vocab_size, self.model.embedding_width
        )
        self.ids = self.input("input_ids")
        self.attended = self.op.Cast(self.input("attention_mask"), to=ir.DataType.BOOL)
        self.columns = self.op.Range(0, self.op.Gather(self.op.Shape(self.ids), 1), 1)

    def input(self, name: str) -> ir.Value:
        return self.builder.input(name, INT64, ["batch", "tokens"])

    def final_states(self) -> ir.Value:
        x, attention = self.embeddings(), Attention(self.modules, self.attended, self.columns)
        mixers = Mixers(self.modules, self.attended)
        for index, layer in enumerate(self.model.layers):
            scope, norms = f"{self.names.layers}.{index}.", self.names.attention_norms
            if not layer.normed_input:
                norms = replace(norms, input=None)
            mix = partial(attention, layer=layer)
            if layer.mixer:
                mix = partial(mixers, mixer=layer.mixer)
            x = self.sublayer(x, scope, norms, mix)
            x = self.sublayer(x, scope, self.names.mlp_norms, self.mlp)
        return self.modules.norm(x, self.names.final_norm)

    def embeddings(self) -> ir.Value:
        op, model, names = self.op, self.model, self.names

        def table(name: str | None, rows: int) -> ir.Value:
            return self.modules.parameter(f"{name}.weight", rows, model.embedding_width)

        x = op.Gather(self.words, self.ids)
        if model.embedding_scale != 1:
            x = op.Mul(x, model.embedding_scale)
        if model.token_types == 1:
            x = op.Add(x, table(names.token_types, 1))
        elif model.token_types:
            types = self.input("token_type_ids")
            x = op.Add(x, op.Gather(table(names.token_types, model.token_types), types))
        if names.positions:
            first = 0 if model.position_pad_id is None else model.position_pad_id + 1
            x = op.Add(
                x, op.Gather(table(names.positions, first + model.max_length), self.positions())
            )
        x = self.modules.norm(x, names.embedding_norm, width=model.embedding_width)
        if name := names.embedding_projection:
            x = self.modules.linear(x, name, model.embedding_width, model.hidden, bias=True)
        return x

    def positions(self) -> ir.Value:
        """Counted from each row's first attended token. Padding counts on, inside the table."""
        op, pad_id = self.op, self.model.position_pad_id
        first = op.ArgMax(op.Cast(self.attended, to=INT64), axis=1, keepdims=1)
        if pad_id is None:
            return self._bounded(op.Sub(self.columns, first), self.model.max_length - 1)
        counted = op.And(op.GreaterOrEqual(self.columns, first), op.Not(op.Equal(self.ids, pad_id)))
        counts = op.CumSum(op.Cast(counted, to=INT64), 1)
        return op.Add(self._bounded(op.Where(counted, counts, 0), self.model.max_length), pad_id)

    def _bounded(self, positions: ir.Value, last: int) -> ir.Value:
        """Only at padding: a row that is too long must fail."""
        return self.op.Where(self.attended, positions, self.op.Clip(positions, 0, last))

    def sublayer(
        self,
        x: ir.Value,
        scope: str,
        norms: NormPlaces,
        function: Callable[[ir.Value, str], ir.Value],
    ) -> ir.Value:
        norm = partial(self.modules.norm, scope=scope)
        y = norm(function(norm(x, norms.input), scope), norms.output)
        if norms.factor:
            y = self.op.Mul(y, self.modules.parameter(scope + norms.factor, self.model.hidden))
        y = norm(self.op.Add(x, y), norms.sum)
        return norm(self.op.Add(x, y), norms.second_sum) if norms.second_sum else y

    def mlp(self, x: ir.Value, scope: str) -> ir.Value:
        model, modules = self.model, self.modules
        widths = [model.intermediate] * (2 if model.gated else 1)
        bias = model.mlp_bias and not model.unbiased_up
        first, *up = modules.linears(x, scope, self.names.up, model.hidden, widths, bias)
        y = modules.activation(first, model.activation)
        if up:
            y = self.op.Mul(y, *up)
        return modules.linear(
            y, scope + self.names.down, model.intermediate, model.hidden, model.mlp_bias
        )
