"""The recurrent mixers in the standard graph.

Between its two projections each is a call of a function, which stock ONNX Runtime runs token by
token, and in whose place the passes put the operator of the same name.
"""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import OpBuilder, build_function

from onnxruntime_ep_amx.export.architecture import GatedDeltaRule, Mixer, ShortConvolution
from onnxruntime_ep_amx.export.modules import Modules
from onnxruntime_ep_amx.export.tensors import Tensor
from onnxruntime_ep_amx.graph_passes.recognition.mixers import FUNCTIONS

FLOAT = ir.TensorType(ir.DataType.FLOAT)
LENGTH_EPSILON = 1e-6  # Of a query or a key. No config sets it.


class Mixers:
    def __init__(self, modules: Modules, attended: ir.Value) -> None:
        self.modules, self.attended = modules, attended
        self.architecture = modules.checkpoint.architecture
        self.function = functools.cache(self._function)

    def __call__(self, x: ir.Value, scope: str, mixer: Mixer) -> ir.Value:
        modules, hidden, take = self.modules, self.architecture.hidden, self.modules.checkpoint.take
        parts = [take(f"{scope}{name}.weight", rows, hidden) for name, rows in mixer.inputs.items()]
        rows = sum(mixer.inputs.values())
        joined = Tensor((rows, hidden), lambda: np.concatenate([part.read() for part in parts]))
        projected = modules.op.MatMul(x, modules.constant(f"{scope}mixer", joined.transposed()))

        stored = take(f"{scope}{mixer.convolution}.weight", mixer.channels, 1, mixer.taps)
        taps = Tensor((mixer.taps, mixer.channels), lambda: stored.read()[:, 0].T.copy())
        weights = [modules.constant(f"{scope}taps", taps)]
        if isinstance(mixer, GatedDeltaRule):
            logarithms = take(scope + mixer.log_rates, mixer.value_heads)
            rates = Tensor(logarithms.shape, lambda: np.exp(logarithms.read()))
            weights += [
                modules.constant(f"{scope}rates", rates),
                modules.parameter(scope + mixer.step_bias, mixer.value_heads),
                modules.parameter(f"{scope}{mixer.norm}.weight", mixer.value_dim),
            ]
        function, attributes = self.function(mixer), self._attributes(mixer)
        y = modules.builder.call(function, projected, self.attended, *weights, **attributes)
        return modules.linear(y, scope + mixer.output, mixer.outputs, hidden, bias=False)

    def _attributes(self, mixer: Mixer) -> dict[str, Any]:
        """Those of the operator. The function's body has them built in."""
        if isinstance(mixer, ShortConvolution):
            return {"kernel_size": mixer.taps, "channels": mixer.channels}
        names = ("key_heads", "value_heads", "key_dim", "value_dim")
        sizes = {name: getattr(mixer, name) for name in names}
        return {"kernel_size": mixer.taps, "epsilon": self.architecture.norm.epsilon, **sizes}

    def _function(self, mixer: Mixer) -> ir.Function:
        attributes, inputs = self._attributes(mixer), ["x", "attended", "taps"]
        body: Callable[..., ir.Value] = functools.partial(_short_convolution, mixer)
        if isinstance(mixer, GatedDeltaRule):
            body = functools.partial(_gated_delta_rule, mixer, attributes["epsilon"])
            inputs += ["rates", "step_bias", "gain"]
        self.modules.builder.graph.opset_imports[FUNCTIONS] = 1
        return build_function(
            body,
            [ir.Value(name=name) for name in inputs],
            domain=FUNCTIONS,
            name=type(mixer).__name__,
            attributes=_declared(attributes),
            opset_imports={"": self.modules.builder.graph.opset_imports[""]},
        )


def _declared(attributes: Mapping[str, Any]) -> list[ir.Attr]:
    made = ir.convenience.convert_attributes(attributes)
    return [ir.Attr(attribute.name, attribute.type, None) for attribute in made]


def _without_padding(op: OpBuilder, x: ir.Value, attended: ir.Value) -> ir.Value:
    return op.Where(op.Unsqueeze(attended, [2]), x, op.Constant(value_float=0.0))


def _convolved(op: OpBuilder, mixer: Mixer, x: ir.Value, taps: ir.Value) -> ir.Value:
    """Each channel by itself, over a token and those before it."""
    by_channel = op.Conv(
        op.Transpose(x, perm=[0, 2, 1]),
        op.Unsqueeze(op.Transpose(taps), [1]),
        group=mixer.channels,
        pads=[mixer.taps - 1, 0],
    )
    return op.Transpose(by_channel, perm=[0, 2, 1])


def _short_convolution(
    mixer: Mixer, op: OpBuilder, x: ir.Value, attended: ir.Value, taps: ir.Value
) -> ir.Value:
    b, c, x = op.Split(_without_padding(op, x, attended), axis=2, num_outputs=3, _outputs=3)
    return op.Mul(c, _convolved(op, mixer, op.Mul(b, x), taps))


def _gated_delta_rule(
    mixer: GatedDeltaRule,
    epsilon: float,
    op: OpBuilder,
    x: ir.Value,
    attended: ir.Value,
    taps: ir.Value,
    rates: ir.Value,
    step_bias: ir.Value,
    gain: ir.Value,
) -> ir.Value:
    heads, keys = mixer.value_heads, mixer.key_heads * mixer.key_dim

    def silu(x: ir.Value) -> ir.Value:
        return op.Mul(x, op.Sigmoid(x))

    def unit_rows(x: ir.Value) -> ir.Value:
        """[batch, tokens, value heads, 1, key_dim]"""
        x = op.Reshape(x, [0, 0, mixer.key_heads, 1, mixer.key_dim])
        x = op.Gather(x, [head * mixer.key_heads // heads for head in range(heads)], axis=2)
        squares = op.Add(op.ReduceSumSquare(x, [-1]), op.Constant(value_float=LENGTH_EPSILON))
        return op.Div(x, op.Sqrt(squares))

    x = _without_padding(op, x, attended)
    qkv, strengths, steps, gates = op.Split(x, [*mixer.inputs.values()], axis=2, _outputs=4)
    qkv = silu(_convolved(op, mixer, qkv, taps))
    q, k, v = op.Split(qkv, [keys, keys, mixer.outputs], axis=2, _outputs=3)
    decays = op.Exp(op.Neg(op.Mul(rates, op.Softplus(op.Add(steps, step_bias)))))

    shape = op.Concat(op.Shape(x, end=1), [heads, mixer.key_dim, mixer.value_dim], axis=0)
    # ONNX Runtime needs the shapes of the body's results, even where the graph's inputs have none.
    sizes = {"matrix": (mixer.key_dim, mixer.value_dim), "q": (1, mixer.key_dim)}
    sizes |= {"k": (1, mixer.key_dim), "v": (1, mixer.value_dim)}
    sizes |= {"strength": (1, 1), "decay": (1, 1)}
    inputs = [
        ir.Value(name=f"token_{name}", type=FLOAT, shape=ir.Shape([None, heads, *size]))
        for name, size in sizes.items()
    ]
    outputs = [ir.Value(name=name, type=FLOAT) for name in ("next_matrix", "token_result")]
    _, results = op.Scan(
        op.ConstantOfShape(shape),
        op.Mul(unit_rows(q), op.Constant(value_float=mixer.key_dim**-0.5)),
        unit_rows(k),
        op.Reshape(v, [0, 0, heads, 1, mixer.value_dim]),
        op.Unsqueeze(op.Sigmoid(strengths), [3, 4]),
        op.Unsqueeze(decays, [3, 4]),
        body=op.builder.subgraph(_one_token, inputs, outputs, name="one_token"),
        num_scan_inputs=5,
        scan_input_axes=[1] * 5,
        scan_output_axes=[1],
        _outputs=2,
    )
    normed = op.RMSNormalization(results, gain, axis=-1, epsilon=epsilon)
    return op.Mul(op.Reshape(normed, [0, 0, mixer.outputs]), silu(gates))


def _one_token(
    op: OpBuilder,
    matrix: ir.Value,
    q: ir.Value,
    k: ir.Value,
    v: ir.Value,
    strength: ir.Value,
    decay: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    op.builder.push_module("token")  # Its names must differ from those around it.
    matrix = op.Mul(matrix, decay)
    update = op.Mul(strength, op.Sub(v, op.MatMul(k, matrix)))
    matrix = op.Add(matrix, op.Mul(op.Transpose(k, perm=[0, 1, 3, 2]), update))
    return matrix, op.MatMul(q, matrix)
