"""The standard graph: opset 23, float32, and right in stock ONNX Runtime on any padding."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import numpy as np
import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.checkpoint import EMBEDDING, Checkpoint
from onnxruntime_ep_amx.export.heads import Head
from onnxruntime_ep_amx.export.tensors import Tensor

OPSET = 23
IR_VERSION = 11  # The one that came with that opset. ONNX Runtime refuses any newer than itself.
FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def build_model(checkpoint: Checkpoint, head: Head) -> ir.Model:
    """Checks the name and shape of every tensor, but reads none of them."""
    graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name=head.task)
    _Decoder(GraphBuilder(graph), checkpoint).build(head)
    for node in graph:
        node.metadata_props.clear()  # The builder's notes would be most of the file.
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="onnxruntime-ep-amx")


class _Decoder:
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint) -> None:
        self.builder, self.op = builder, builder.op
        self.checkpoint, self.sizes = checkpoint, checkpoint.architecture
        op = self.op

        self.ids = builder.input("input_ids", INT64, ["batch", "tokens"])
        attention_mask = builder.input("attention_mask", INT64, ["batch", "tokens"])
        self.attended = op.Cast(attention_mask, to=ir.DataType.BOOL)
        self.columns = op.Range(0, op.Gather(op.Shape(self.ids), 1), 1)
        causal = op.LessOrEqual(self.columns, op.Unsqueeze(self.columns, [1]))
        self.mask = op.And(causal, op.Unsqueeze(self.attended, [1, 2]))

        # ONNX Runtime does not broadcast the rotary tables over the batch.
        positions = op.Expand(op.Cast(self.columns, to=FLOAT), op.Shape(self.ids))
        frequencies = op.initializer(ir.tensor(self.sizes.frequencies), "rotary_frequencies")
        angles = op.Mul(op.Unsqueeze(positions, [2]), frequencies)
        self.cos, self.sin = op.Cos(angles), op.Sin(angles)

    def build(self, head: Head) -> None:
        op, hidden = self.op, self.sizes.hidden
        x = op.Gather(self.weight(EMBEDDING, self.sizes.vocab_size, hidden), self.ids)
        for index in range(self.sizes.layers):
            layer = f"layers.{index}"
            normed = self.norm(x, f"{layer}.input_layernorm", hidden)
            x = op.Add(x, self.attention(normed, f"{layer}.self_attn"))
            normed = self.norm(x, f"{layer}.post_attention_layernorm", hidden)
            x = op.Add(x, self.mlp(normed, f"{layer}.mlp"))
        pooled = self.norm(self.pool(x, head.pad_id), "norm", hidden)

        if head.weights is None:
            # Not LpNormalization, which ONNX Runtime 1.24 lacks at this opset.
            output = op.Div(pooled, op.Max(op.ReduceL2(pooled, [1]), 1e-12))
            name, width = "sentence_embedding", hidden
        else:
            output = op.MatMul(pooled, self.initializer("head.weight", _transposed(head.weights)))
            name, width = "logits", len(head.names)
        output.dtype, output.shape = FLOAT, ir.Shape(["batch", width])
        self.builder.add_output(output, name)

    def attention(self, x: ir.Value, name: str) -> ir.Value:
        op, sizes = self.op, self.sizes

        def project(letter: str, heads: int) -> ir.Value:
            width = heads * sizes.head_dim
            y = self.linear(x, f"{name}.{letter}_proj", sizes.hidden, width, bias=sizes.qkv_bias)
            y = op.Reshape(y, [0, 0, heads, sizes.head_dim])
            if sizes.qk_norm and letter != "v":
                y = self.norm(y, f"{name}.{letter}_norm", sizes.head_dim)
            return op.Transpose(y, perm=[0, 2, 1, 3])

        q = op.RotaryEmbedding(project("q", sizes.heads), self.cos, self.sin)
        k = op.RotaryEmbedding(project("k", sizes.kv_heads), self.cos, self.sin)
        y = op.Attention(q, k, project("v", sizes.kv_heads), self.mask, scale=sizes.head_dim**-0.5)
        width = sizes.heads * sizes.head_dim
        y = op.Reshape(op.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, width])
        return self.linear(y, f"{name}.o_proj", width, sizes.hidden, bias=sizes.output_bias)

    def mlp(self, x: ir.Value, name: str) -> ir.Value:
        op, hidden, width = self.op, self.sizes.hidden, self.sizes.intermediate
        gate = self.linear(x, f"{name}.gate_proj", hidden, width)
        up = self.linear(x, f"{name}.up_proj", hidden, width)
        gated = op.Mul(op.Mul(gate, op.Sigmoid(gate)), up)
        return self.linear(gated, f"{name}.down_proj", width, hidden)

    def pool(self, x: ir.Value, pad_id: int | None) -> ir.Value:
        """Each row's last attended token that is not `pad_id`, or else its first."""
        op, rank = self.op, self.columns
        if pad_id is not None:
            rank = op.Where(op.Equal(self.ids, pad_id), 0, rank)
        chosen = op.ArgMax(op.Where(self.attended, rank, -1), axis=1, keepdims=1)
        return op.GatherND(x, chosen, batch_dims=1)

    def norm(self, x: ir.Value, name: str, width: int) -> ir.Value:
        gain = self.weight(f"{name}.weight", width)
        return self.op.RMSNormalization(x, gain, axis=-1, epsilon=self.sizes.epsilon)

    def linear(
        self, x: ir.Value, name: str, inputs: int, outputs: int, bias: bool = False
    ) -> ir.Value:
        weights = _transposed(self.checkpoint.take(f"{name}.weight", outputs, inputs))
        y = self.op.MatMul(x, self.initializer(f"{name}.weight", weights))
        return self.op.Add(y, self.weight(f"{name}.bias", outputs)) if bias else y

    def weight(self, name: str, *shape: int) -> ir.Value:
        return self.initializer(name, self.checkpoint.take(name, *shape))

    def initializer(self, name: str, tensor: Tensor) -> ir.Value:
        lazy = ir.LazyTensor(lambda: ir.Tensor(tensor.read()), FLOAT, ir.Shape(tensor.shape))
        return self.builder.initializer(lazy, name)


def _transposed(tensor: Tensor) -> Tensor:
    return Tensor(tensor.shape[::-1], lambda: np.transpose(tensor.read()))
