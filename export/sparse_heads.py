"""The two ways in which sentence-transformers makes a sparse vector of a text's hidden states."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

from pathlib import Path
from typing import Literal, NamedTuple

import onnx_ir as ir
from pydantic import PositiveInt

from onnxruntime_ep_amx.export import heads
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.metadata.source_model import Settings
from onnxruntime_ep_amx.export.metadata.st_modules import Module, Readout
from onnxruntime_ep_amx.export.readout import apply_readout
from onnxruntime_ep_amx.export.tensors import Tensor, open_tensors
from onnxruntime_ep_amx.messages import AmxError


class Splade(NamedTuple):
    pooling: Literal["max", "sum"]
    logarithms: int  # How often a token's positive logits go through log(1 + x).


class Autoencoder(NamedTuple):
    readout: Readout  # Of the dense vector that it encodes.
    standardizes: bool
    centre: Tensor
    weight: Tensor
    bias: Tensor
    active: int  # How many latents a text keeps.


def read_splade(settings: Settings) -> Splade:
    activation = settings.get("activation_function", Literal["relu", "log1p_relu"])
    pooling = settings.get("pooling_strategy", Literal["max", "sum"], "max")
    return Splade(pooling, 2 if activation == "log1p_relu" else 1)


def splade(transformer: Transformer, states: ir.Value, head: Splade) -> ir.Value:
    op = transformer.op
    x = op.Relu(heads.masked_logits(transformer, states))
    for _ in range(head.logarithms):
        x = op.Log(op.Add(x, 1.0))
    x = op.Mul(x, op.Unsqueeze(op.Cast(transformer.attended, to=ir.DataType.FLOAT), [2]))
    return (op.ReduceMax if head.pooling == "max" else op.ReduceSum)(x, [1], keepdims=0)


def read_autoencoder(module: Module, readout: Readout) -> Autoencoder:
    settings, width = module.settings(), readout.width
    stored = open_tensors(module.source, str(Path(module.path, "model")))
    latents = settings.get("hidden_dim", PositiveInt, 512)

    def tensor(shape: tuple[int, ...], *names: str) -> Tensor:
        found = next((stored[name] for name in names if name in stored), None)
        if found is None or found.shape != shape:
            where = f"{module.source.name}/{module.path}"
            raise AmxError(f"{where} holds no {names[0]} of the shape {list(shape)}")
        return found

    return Autoencoder(
        readout,
        standardizes=settings.get("normalize", bool, False),
        centre=tensor((width,), "pre_bias"),
        # The decoder shares it, and safetensors keeps one of the names.
        weight=tensor((latents, width), "encoder.weight", "decoder.linear.weight"),
        bias=tensor((latents,), "latent_bias"),
        active=settings.get("k", PositiveInt, 8),
    )


def latents(transformer: Transformer, states: ir.Value, head: Autoencoder) -> ir.Value:
    """All that are positive. The caller may choose how many to keep."""
    op, constant = transformer.op, transformer.modules.constant
    x = apply_readout(transformer.builder, states, transformer.attended, head.readout)
    if head.standardizes:
        x = op.Sub(x, op.ReduceMean(x, [1]))
        variance = op.Div(op.ReduceSumSquare(x, [1]), head.readout.width - 1.0)
        x = op.Div(x, op.Add(op.Sqrt(variance), 1e-5))
    x = op.Sub(x, constant("autoencoder.centre", head.centre))
    x = op.MatMul(x, constant("autoencoder.weight", head.weight.transposed()))
    return op.Relu(op.Add(x, constant("autoencoder.bias", head.bias)))
