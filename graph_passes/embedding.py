"""Embedding tables are stored in the narrowest type that loses nothing, and a tied one once."""

import numpy as np
import onnx_ir as ir

from .building import Before
from .constants import Array, add_lazy, dims, quantized, reader
from .inputs import lookups, table_rows
from .operators import add_operator
from .quantized import Quantized
from .rewriting import DOMAIN, operand, replace

ROWS_AT_ONCE = 4096
# For a table as small as that of token types, the Cast would cost more than it saves.
FEWEST_ROWS = 16


def narrow_embeddings(model: ir.Model) -> None:
    for lookup in lookups(model.graph):
        table = operand(lookup)
        if any((user.domain, user.op_type) == (DOMAIN, "Linear") for user in table.consumers()):
            tied = add_operator(lookup, "Embedding", tokens=operand(lookup, 1), weights=table)
            replace(lookup.outputs[0], tied.outputs[0])
            continue
        if (codes := quantized(table)) and table_rows(lookup) >= FEWEST_ROWS:
            replace(lookup.outputs[0], _decoded_rows(lookup, codes))
            continue
        read = reader(table)
        dtype = _narrowest(read()) if table_rows(lookup) >= FEWEST_ROWS else ir.DataType.FLOAT
        op = Before(lookup)
        narrow = add_lazy(model.graph, "embedding", dims(table), read, dtype)
        rows = op.Gather(narrow, operand(lookup, 1))
        if dtype != ir.DataType.FLOAT:
            rows = op.Cast(rows, to=ir.DataType.FLOAT)
        replace(lookup.outputs[0], rows)


def _decoded_rows(lookup: ir.Node, table: Quantized) -> ir.Value:
    op, index = Before(lookup), operand(lookup, 1)
    sample = table.codes()
    dtype, (_, groups, size) = ir.DataType.from_numpy(sample.dtype), sample.shape
    codes = add_lazy(op.graph, "embedding", sample.shape, table.codes, dtype)
    zeros, scales = (
        op.Gather(x, index) if len(x) > 1 else x[0] for x in (table.zeros, table.scales)
    )
    values = op.Mul(op.Sub(op.Cast(op.Gather(codes, index), to=ir.DataType.FLOAT), zeros), scales)
    rows = op.Reshape(values, [0] * (len(dims(lookup.outputs[0])) - 1) + [groups * size])
    return rows if groups * size == table.shape[1] else op.Slice(rows, [0], [table.shape[1]], [-1])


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
