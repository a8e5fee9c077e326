"""The embedding table is stored in the narrowest type that loses nothing."""

import numpy as np
import onnx_ir as ir

from .constants import Array, add_lazy, dims, reader
from .rewriting import insert, operand

ROWS_AT_ONCE = 4096


def narrow_embedding(model: ir.Model, lookup: ir.Node) -> None:
    table = operand(lookup)
    read = reader(table)
    dtype = _narrowest(read())
    narrow = add_lazy(model.graph, "embedding", dims(table), read, dtype)
    rows = insert(lookup, "Gather", narrow, operand(lookup, 1), domain="")
    if dtype != ir.DataType.FLOAT:
        rows = insert(lookup, "Cast", rows, domain="", to=ir.DataType.FLOAT)
    lookup.outputs[0].replace_all_uses_with(rows)


def _narrowest(table: Array) -> ir.DataType:
    blocks = [table[start : start + ROWS_AT_ONCE] for start in range(0, len(table), ROWS_AT_ONCE)]
    for dtype in (ir.DataType.BFLOAT16, ir.DataType.FLOAT16):
        narrow = dtype.numpy()
        with np.errstate(over="ignore"):
            lossless = table.dtype == narrow or all(
                np.array_equal(block.astype(narrow).astype(table.dtype), block) for block in blocks
            )
        if lossless:
            return dtype
    return ir.DataType.FLOAT
