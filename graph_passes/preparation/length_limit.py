"""A table of learned positions limits the length of a row, whatever a config says."""

import bisect

import onnx_ir as ir

from ..constants import dims
from ..inputs import Text, lookups, table_rows
from ..probing import Probe, compile_part
from ..rewriting import NotFusable, ancestors, operand


def longest_row(probe: Probe) -> int:
    inputs, longest = probe.inputs, probe.max_length
    if not isinstance(inputs, Text):
        return probe.length
    for lookup in lookups(probe.graph):
        index = operand(lookup, 1)
        per_token = dims(index) in ((probe.length,), (1, probe.length), (probe.batch, probe.length))
        if not per_token or index.is_graph_input() or probe.is_hidden_state(index):
            if index is inputs.positions:
                longest = min(longest, table_rows(lookup))
        elif inputs.positions not in ancestors([index]):
            longest = _longest_for(probe, index, table_rows(lookup), longest)
    return longest


def _longest_for(probe: Probe, index: ir.Value, rows: int, limit: int) -> int:
    run = compile_part(probe.graph, [index])

    def fails(length: int) -> bool:
        try:
            (indices,) = run(probe.inputs.feeds("1" * length))
        except NotFusable:
            return True
        return bool(indices.shape[-1] != length or indices.max() >= rows)

    return bisect.bisect(range(1, limit), False, key=fails) if fails(limit) else limit
