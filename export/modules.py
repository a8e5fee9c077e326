"""A checkpoint's modules as standard nodes. Shapes are checked now, and tensors read later."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.architecture import Activation
from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.tensors import Floats, Tensor


class Modules:
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint) -> None:
        self.builder, self.op, self.checkpoint = builder, builder.op, checkpoint

    def constant(self, name: str, tensor: Tensor) -> ir.Value:
        return self.builder.initializer(tensor.lazy(), name)

    def parameter(self, name: str, *shape: int) -> ir.Value:
        return self.constant(name, self.checkpoint.take(name, *shape))

    def linear(self, x: ir.Value, name: str, inputs: int, outputs: int, bias: bool) -> ir.Value:
        return self.linears(x, "", name, inputs, [outputs], bias)[0]

    def linears(
        self,
        x: ir.Value,
        scope: str,
        names: tuple[str, ...] | str,
        inputs: int,
        widths: list[int],
        bias: bool,
    ) -> list[ir.Value]:
        """A product of x for each width: by a module each, or by one that holds all their rows."""
        if not isinstance(names, str):
            return [
                self.linear(x, scope + name, inputs, width, bias)
                for name, width in zip(names, widths, strict=True)
            ]
        name, products = scope + names, []
        for index, width in enumerate(widths):
            start = sum(widths[:index])
            part = f"{name}.{index}" if len(widths) > 1 else name
            weights = self.checkpoint.take(f"{name}.weight", sum(widths), inputs)
            y = self.op.MatMul(
                x, self.constant(f"{part}.weight", weights.part(start, width).transposed())
            )
            if bias:
                biases = self.checkpoint.take(f"{name}.bias", sum(widths))
                y = self.op.Add(y, self.constant(f"{part}.bias", biases.part(start, width)))
            products.append(y)
        return products

    def some_outputs(
        self, x: ir.Value, name: str, outputs: int, bias: bool, rows: NDArray[np.intp]
    ) -> ir.Value:
        """Those `rows` of a module that takes a hidden state to so many outputs."""
        take, part = self.checkpoint.take, f"{name}.{rows[0]}"
        weights = take(f"{name}.weight", outputs, self.checkpoint.architecture.hidden)
        y = self.op.MatMul(x, self.constant(f"{part}.weight", weights.picked(rows).transposed()))
        if not bias:
            return y
        biases = take(f"{name}.bias", outputs)
        return self.op.Add(y, self.constant(f"{part}.bias", biases.picked(rows)))

    def norm(
        self,
        x: ir.Value,
        name: str | None,
        scope: str = "",
        width: int = 0,
        edit_gain: Callable[[Floats], Floats] = lambda gain: gain,
    ) -> ir.Value:
        """x itself where the family names no norm. `width` is the hidden size unless given."""
        if name is None:
            return x
        architecture = self.checkpoint.architecture
        norm, name, width = architecture.norm, scope + name, width or architecture.hidden
        stored = self.checkpoint.take(f"{name}.weight", width)
        gain = self.constant(
            f"{name}.weight", Tensor((width,), lambda: edit_gain(stored.read() + norm.gain_offset))
        )
        if norm.kind == "rms":
            return self.op.RMSNormalization(x, gain, axis=-1, epsilon=norm.epsilon)
        bias = [self.parameter(f"{name}.bias", width)] if norm.bias else []
        return self.op.LayerNormalization(x, gain, *bias, axis=-1, epsilon=norm.epsilon)

    def activation(self, x: ir.Value, kind: Activation) -> ir.Value:
        match kind:
            case "gelu":
                return self.op.Gelu(x)
            case "gelu_tanh":
                return self.op.Gelu(x, approximate="tanh")
            case "relu":
                return self.op.Relu(x)
            case "silu":
                return self.op.Mul(x, self.op.Sigmoid(x))
            case "tanh":
                return self.op.Tanh(x)
