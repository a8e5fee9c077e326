"""The standard graph of a model whose tokens are the patches of an image."""

# onnxscript's operators are untyped.
# mypy: warn-return-any=False

import numpy as np
import onnx_ir as ir
from onnxscript import GraphBuilder

from onnxruntime_ep_amx.export.checkpoint import Checkpoint
from onnxruntime_ep_amx.export.graph import Transformer
from onnxruntime_ep_amx.export.tensors import Floats, Tensor

_CUBIC = -0.75  # The parameter of PyTorch's cubic convolution.


class VisionTransformer(Transformer):
    def __init__(self, builder: GraphBuilder, checkpoint: Checkpoint, size: list[int]) -> None:
        assert checkpoint.architecture.patches
        self.patches, self.size = checkpoint.architecture.patches, size
        super().__init__(builder, checkpoint)

    def add_inputs(self) -> None:
        op, tokens = self.op, self.patches.tokens(self.size)
        shape: list[int | str] = ["batch", 3, *self.size]
        self.pixels = self.builder.input("pixel_values", ir.DataType.FLOAT, shape)
        self.batch = op.Shape(self.pixels, end=1)
        self.columns = op.initializer(ir.tensor(np.arange(tokens)), "columns")
        self.attended = op.ConstantOfShape(
            op.Concat(self.batch, [tokens], axis=0), value=ir.tensor(np.array([True]))
        )

    def embeddings(self) -> ir.Value:
        op, modules, hidden, name = self.op, self.modules, self.model.hidden, self.names.words
        kernel = modules.parameter(f"{name}.weight", hidden, 3, *self.patches.size)
        bias = modules.parameter(f"{name}.bias", hidden)
        x = op.Conv(self.pixels, kernel, bias, strides=self.patches.size)
        x = op.Transpose(op.Reshape(x, [0, hidden, -1]), perm=[0, 2, 1])
        first = modules.parameter("embeddings.cls_token", 1, 1, hidden)
        first = op.Expand(first, op.Concat(self.batch, [1, hidden], axis=0))
        return op.Add(op.Concat(first, x, axis=1), self.positions())

    def positions(self) -> ir.Value:
        """Those of the patches are resized, if the image has another size than in training."""
        name, patches, hidden = str(self.names.positions), self.patches, self.model.hidden
        stored = self.checkpoint.take(name, 1, self.model.max_length, hidden)
        before, after = patches.grid(patches.image_size), patches.grid(self.size)

        def read() -> Floats:
            table = stored.read()[0]
            rows, columns = map(_bicubic_weights, before, after)
            grid = columns @ np.tensordot(rows, table[1:].reshape(*before, hidden), 1)
            return np.concatenate([table[:1], grid.reshape(-1, hidden)], dtype=np.float32)[None]

        resized = Tensor((1, patches.tokens(self.size), hidden), read)
        return self.modules.constant(name, stored if before == after else resized)


def _bicubic_weights(before: int, after: int) -> Floats:
    """[after, before]: as `interpolate` resizes one axis, without aligned corners."""
    centres = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    x = abs(taps - centres)
    near, far = ((_CUBIC + 2) * x - _CUBIC - 3) * x**2 + 1, _CUBIC * (x - 1) * (x - 2) ** 2
    weights = np.zeros((after, before), np.float32)
    places = np.arange(after)[:, None], taps.clip(0, before - 1)
    np.add.at(weights, places, np.where(x <= 1, near, far))
    return weights
