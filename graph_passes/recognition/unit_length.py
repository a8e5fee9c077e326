"""An embedder's L2 normalisation becomes RmsNorm, whose sum does not depend on the batch."""

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter.pattern import ANY_VALUE, OrValue

from ..constants import add_constant, dims, scalar
from ..probing import Probe
from ..rewriting import PADDED, Builder, Matcher, Pattern, attributes_of, rewrite

# torch.nn.functional.normalize divides by at least this. A floor so low only guards against zero.
FLOOR = 1e-12


def recognise_unit_length(model: ir.Model, probe: Probe) -> None:
    def fused(op: Builder, x: ir.Value) -> ir.Value | None:
        if not (probe.is_per_row(x) or probe.is_per_token(x)) or not probe.is_hidden_state(x):
            return None
        width = dims(x)[-1]
        gain = add_constant(model.graph, "gain", np.full(width, width**-0.5, np.float32))
        return op.RmsNorm(x, gain, epsilon=FLOOR**2 / width, _domain=PADDED)

    def divided(op: Matcher, x: Pattern, floor: Pattern) -> Pattern:
        length = op.ReduceL2(x, _allow_other_inputs=True, _outputs=["length"])
        floored = OrValue([op.Clip(length, floor), op.Max(length, floor), length])
        return op.Div(x, OrValue([op.Expand(floored, ANY_VALUE), floored]), _outputs=["result"])

    def from_parts(
        op: Builder, x: ir.Value, floor: ir.Value | None, length: ir.Value, result: ir.Value
    ) -> ir.Value | None:
        harmless = floor is None or 0 < (scalar(floor) or 0) <= FLOOR * 1.01
        by_rows = dims(length) == (*dims(x)[:-1], 1) and dims(result) == dims(x)
        return fused(op, x) if harmless and by_rows else None

    def standard(op: Matcher, x: Pattern) -> Pattern:
        return op.LpNormalization(x, _outputs=["result"])

    def from_standard(op: Builder, x: ir.Value, result: ir.Value) -> ir.Value | None:
        attributes = attributes_of(result)
        by_rows = attributes.get_int("axis", -1) in (-1, len(dims(x)) - 1)
        return fused(op, x) if by_rows and attributes.get_int("p", 2) == 2 else None

    rewrite(model, (divided, from_parts), (standard, from_standard))
