"""The standard graph: opset 23, float32, and right in stock ONNX Runtime on any padding."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export import pooling
from onnxruntime_ep_amx.export.architecture import Classifier, NormPlaces
from onnxruntime_ep_amx.export.attention import Attention
from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.embedding import add_readout
from onnxruntime_ep_amx.export.heads import Head
from onnxruntime_ep_amx.export.modules import Modules
from onnxruntime_ep_amx.export.tensors import Tensor
from onnxruntime_ep_amx.messages import AmxError

OPSET = 23
IR_VERSION = 11  # The one that came with that opset. ONNX Runtime refuses any newer than itself.
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def build_model(checkpoint: Checkpoint, head: Head) -> ir.Model:
    """Checks the name and shape of every tensor, but reads none of the large ones."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=head.task)
    _Transformer(GraphBuilder(graph), checkpoint).build(head)
    for node in graph:
        node.metadata_props.clear()  # The builder's notes would be most of the file.
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="onnxruntime-ep-amx")


class _Transformer:
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint) -> None:
        self.builder, self.op, self.modules = builder, builder.op, Modules(builder, checkpoint)
        self.checkpoint, self.model = checkpoint, checkpoint.architecture
        self.names = self.model.names
        self.words = self.modules.parameter(
            f"{self.names.words}.weight", self.model.vocab_size, self.model.hidden
        )
        self.ids = self.input("input_ids")
        self.attended = self.op.Cast(self.input("attention_mask"), to=ir.DataType.BOOL)
        self.columns = self.op.Range(0, self.op.Gather(self.op.Shape(self.ids), 1), 1)

    def input(self, name: str) -> ir.Value:
        return self.builder.input(name, INT64, ["batch", "tokens"])

    def build(self, head: Head) -> None:
        states = self.final_states()
        if head.readout:
            add_readout(self.builder, states, self.attended, head)
            return
        rows = ["batch", "tokens"] if head.task == "tag" else ["batch"]
        shape: list[str | int] = [*rows, len(head.names)]
        if head.whole_vocabulary:
            logits, shape = self.vocabulary(states, head), ["marked", self.model.vocab_size]
        elif head.token_ids:
            logits = self.label_tokens(states, head)
        else:
            logits = self.classify(states, head)
        logits.dtype, logits.shape = FLOAT, ir.Shape(shape)
        self.builder.add_output(logits, "logits")

    def final_states(self) -> ir.Value:
        x, attention = self.embeddings(), Attention(self.modules, self.attended, self.columns)
        for index, layer in enumerate(self.model.layers):
            scope, norms = f"{self.names.layers}.{index}.", self.names.attention_norms
            if not layer.normed_input:
                norms = replace(norms, input=None)
            x = self.sublayer(x, scope, norms, partial(attention, layer=layer))
            x = self.sublayer(x, scope, self.names.mlp_norms, self.mlp)
        return self.modules.norm(x, self.names.final_norm)

    def embeddings(self) -> ir.Value:
        op, model, names = self.op, self.model, self.names

        def table(name: str | None, rows: int) -> ir.Value:
            return self.modules.parameter(f"{name}.weight", rows, model.hidden)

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
        return self.modules.norm(x, names.embedding_norm)

    def positions(self) -> ir.Value:
        """Counted from each row's first attended token. Padding stays inside the table."""
        op, pad_id = self.op, self.model.position_pad_id
        first = op.ArgMax(op.Cast(self.attended, to=INT64), axis=1, keepdims=1)
        if pad_id is None:
            return op.Where(self.attended, op.Sub(self.columns, first), 0)
        counted = op.And(op.GreaterOrEqual(self.columns, first), op.Not(op.Equal(self.ids, pad_id)))
        counts = op.CumSum(op.Cast(counted, to=INT64), 1)
        return op.Add(op.Where(op.And(counted, self.attended), counts, 0), pad_id)

    def sublayer(
        self,
        x: ir.Value,
        scope: str,
        norms: NormPlaces,
        function: Callable[[ir.Value, str], ir.Value],
    ) -> ir.Value:
        norm = partial(self.modules.norm, scope=scope)
        y = norm(function(norm(x, norms.input), scope), norms.output)
        return norm(self.op.Add(x, y), norms.sum)

    def mlp(self, x: ir.Value, scope: str) -> ir.Value:
        model, modules = self.model, self.modules
        widths = [model.intermediate] * (2 if model.gated else 1)
        first, *up = modules.linears(x, scope, self.names.up, model.hidden, widths, model.mlp_bias)
        y = modules.activation(first, model.activation)
        if up:
            y = self.op.Mul(y, *up)
        return modules.linear(
            y, scope + self.names.down, model.intermediate, model.hidden, model.mlp_bias
        )

    def classify(self, states: ir.Value, head: Head) -> ir.Value:
        modules, hidden = self.modules, self.model.hidden
        classifier = self.checkpoint.classifier("token" if head.task == "tag" else "sequence")
        x = self.pool(states, classifier, head.pad_id)
        if dense := classifier.dense:
            x = modules.linear(x, dense.name, hidden, hidden, dense.bias)
            x = modules.norm(modules.activation(x, dense.activation), dense.norm)
        return modules.linear(x, classifier.output, hidden, len(head.names), classifier.bias)

    def pool(self, states: ir.Value, classifier: Classifier, pad_id: int | None) -> ir.Value:
        match classifier.pooling:
            case None:
                return states
            case "first":
                return pooling.first_token(self.builder, states, self.attended)
            case "mean":
                return pooling.mean(self.builder, states, self.attended)
            case "last":
                skipped = None if pad_id is None else self.op.Equal(self.ids, pad_id)
                return pooling.last_token(self.builder, states, self.attended, skipped)

    def label_tokens(self, states: ir.Value, head: Head) -> ir.Value:
        """The logits that a causal model gives to a few tokens, after each row's last."""
        whole, ids = self.causal_head(head), list(head.token_ids)
        weights = Tensor((len(ids), self.model.hidden), lambda: whole.read()[ids]).transposed()
        pooled = pooling.last_token(self.builder, states, self.attended)
        return self.token_logits(pooled, self.modules.constant("head.weight", weights))

    def vocabulary(self, states: ir.Value, head: Head) -> ir.Value:
        """The logits of every token of the vocabulary, after each marked one."""
        op, whole = self.op, self.causal_head(head)
        marks = op.Reshape(op.Cast(self.input("logits_mask"), to=ir.DataType.BOOL), [-1])
        marked = op.Compress(op.Reshape(states, [-1, self.model.hidden]), marks, axis=0)
        if self.checkpoint.has_tied_head():
            return self.token_logits(marked, op.Transpose(self.words))
        return self.token_logits(marked, self.modules.constant("head.weight", whole.transposed()))

    def causal_head(self, head: Head) -> Tensor:
        model = self.model
        if self.names.lm_head is None or head.task == "tag":
            raise AmxError(
                f"Label tokens need a causal model's head and a whole text to judge: for the task "
                f"{head.task}, a {model.family} checkpoint needs a classification head"
            )
        return self.checkpoint.take(f"{self.names.lm_head}.weight", model.vocab_size, model.hidden)

    def token_logits(self, x: ir.Value, weights: ir.Value) -> ir.Value:
        op = self.op
        if cap := self.model.logit_cap:  # Dividing first lets tanh be the GEMM's activation.
            return op.Mul(op.Tanh(op.MatMul(op.Div(x, cap), weights)), cap)
        return op.MatMul(x, weights)
