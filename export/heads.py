"""The heads that a checkpoint's own tensors make, for a task to put after the last layer."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

from collections.abc import Sequence

import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export import pooling
from onnxruntime_ep_amx.export.architecture import ClassificationHead
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.tensors import Tensor
from onnxruntime_ep_amx.messages import AmxError


def add_output(builder: GraphBuilder, name: str, value: ir.Value, *shape: str | int) -> None:
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)
    builder.add_output(value, name)


def classify(
    transformer: Transformer,
    x: ir.Value,
    head: ClassificationHead,
    labels: int,
    pad_id: int | None = None,
) -> ir.Value:
    """A head that pools the last token passes over `pad_id`."""
    modules, hidden = transformer.modules, transformer.model.hidden
    if head.pooling == "lasttoken" and pad_id is not None:
        skipped = transformer.op.Equal(transformer.ids, pad_id)
        x = pooling.last_token(transformer.builder, x, transformer.attended, skipped)
    elif head.pooling and not head.pools_late:
        x = pooling.pool(transformer.builder, head.pooling, x, transformer.attended)
    if dense := head.dense:
        x = modules.linear(x, dense.name, hidden, hidden, dense.bias)
        x = modules.norm(modules.activation(x, dense.activation), dense.norm)
    if head.pooling and head.pools_late:
        x = pooling.pool(transformer.builder, head.pooling, x, transformer.attended)
    return modules.linear(x, head.output, hidden, labels, head.bias)


def masked_logits(transformer: Transformer, x: ir.Value) -> ir.Value:
    """A masked language model's, of the whole vocabulary at every token."""
    model, modules, checkpoint = transformer.model, transformer.modules, transformer.checkpoint
    if (head := model.masked_head) is None:
        raise AmxError(f"This task needs a masked language model, and {model.family} is none")
    width = model.embedding_width
    if dense := head.dense:
        x = modules.linear(x, dense.name, model.hidden, width, dense.bias)
        x = modules.norm(modules.activation(x, dense.activation), dense.norm, width=width)

    def stored(part: str, *names: str) -> str:
        tensors = [f"{name}.{part}" for name in names]
        return next((name for name in tensors if name in checkpoint.tensors), tensors[0])

    tied = [model.names.words] if checkpoint.config.get("tie_word_embeddings", True) else []
    weights = checkpoint.take(stored("weight", head.output, *tied), model.vocab_size, width)
    x = transformer.op.MatMul(x, modules.constant("head.weight", weights.transposed()))
    if not head.biases:
        return x
    return transformer.op.Add(x, modules.parameter(stored("bias", *head.biases), model.vocab_size))


def label_token_logits(transformer: Transformer, states: ir.Value, ids: Sequence[int]) -> ir.Value:
    """The logits that a causal model gives to a few tokens, after each row's last."""
    if max(ids) >= transformer.model.vocab_size:
        raise AmxError(f"A label's token has the id {max(ids)}, outside the model's vocabulary")
    whole = _lm_head(transformer)
    rows = Tensor((len(ids), transformer.model.hidden), lambda: whole.read()[list(ids)])
    pooled = pooling.last_token(transformer.builder, states, transformer.attended)
    weights = transformer.modules.constant("head.weight", rows.transposed())
    return _token_logits(transformer, pooled, weights)


def add_vocabulary_logits(transformer: Transformer, states: ir.Value) -> None:
    """The logits of the whole vocabulary, after each token that `logits_mask` asks for."""
    op, model, whole = transformer.op, transformer.model, _lm_head(transformer)
    mask = op.Reshape(op.Cast(transformer.input("logits_mask"), to=ir.DataType.BOOL), [-1])
    wanted = op.Compress(op.Reshape(states, [-1, model.hidden]), mask, axis=0)
    if transformer.checkpoint.has_tied_head():
        weights = op.Transpose(transformer.words)
    else:
        weights = transformer.modules.constant("head.weight", whole.transposed())
    logits = _token_logits(transformer, wanted, weights)
    add_output(transformer.builder, "logits", logits, "marked", model.vocab_size)


def _lm_head(transformer: Transformer) -> Tensor:
    model = transformer.model
    if (name := model.names.lm_head) is None:
        raise AmxError(
            f"Label tokens need a causal model's head: for this task, a {model.family} checkpoint "
            "needs a classification head"
        )
    return transformer.checkpoint.take(f"{name}.weight", model.vocab_size, model.hidden)


def _token_logits(transformer: Transformer, x: ir.Value, weights: ir.Value) -> ir.Value:
    op = transformer.op
    if cap := transformer.model.logit_cap:  # Dividing first lets tanh be the GEMM's activation.
        return op.Mul(op.Tanh(op.MatMul(op.Div(x, cap), weights)), cap)
    return op.MatMul(x, weights)
