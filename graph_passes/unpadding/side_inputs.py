"""Packing what joins the stream from outside: positions, token types or an image's patches."""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..building import Before
from ..constants import Array, add_constant, dims, reader
from ..inputs import Text, is_lookup
from ..operators import required
from ..probing import Probe, compile_part
from ..rewriting import ancestors, made_by, operand
from .token_stream import is_shared


class _Probed(NamedTuple):
    """A side value at each computed token of the probes, and where that token is."""

    values: Array
    columns: Array
    positions: Array  # Counted from the row's first attended token.

    @property
    def is_uniform(self) -> bool:
        return bool((self.values == self.values[0]).all())


class Packer:
    """`packed(value)` is `value` as [tokens, channels], or as [channels] if all tokens share it."""

    def __init__(self, probe: Probe, pack: ir.Node) -> None:
        self.probe, self.mask = probe, required(pack, "attention_mask")
        _, self.positions, _, _, self.cells = pack.outputs
        self.op = Before(probe.graph[-1])  # The caller sorts the graph afterwards.
        self.packed = functools.cache(self._packed)

    def _packed(self, value: ir.Value) -> ir.Value:
        probe, node = self.probe, value.producer()
        if is_shared(value):
            if len(dims(value)) < 2:
                return value
            flat = self.op.Reshape(value, [-1])
            flat.type, flat.shape = value.type, ir.Shape(dims(value)[-1:])
            return flat
        if not probe.is_hidden_state(value):
            if node and is_lookup(node):
                return self._looked_up(node)
            if add := made_by(value, "Add"):
                terms = [self.packed(operand(add, index)) for index in (0, 1)]
                if not all(map(is_shared, terms)):
                    return self._typed(self.op.Add(*terms), value)
            if dims(value)[-1] == 1 and (seen := self._probed(value, (1,))) and seen.is_uniform:
                return add_constant(probe.graph, "uniform", seen.values[0])
        return self._typed(self._at_cells(value, dims(value)[-1:]), value)

    def _looked_up(self, lookup: ir.Node) -> ir.Value:
        """The index is packed in place of the rows. The commonest ones need not be computed."""
        op, table, index = self.op, operand(lookup), operand(lookup, 1)
        seen = self._probed(index, ())
        if seen and seen.is_uniform:
            return add_constant(op.graph, "row", reader(table)()[seen.values[0]].astype(np.float32))
        counts_columns = isinstance(self.probe.inputs, Text) and not self.probe.inputs.positions
        if seen and counts_columns and np.array_equal(seen.values, seen.positions):
            index = self.positions
        elif seen and np.array_equal(seen.values, seen.columns):
            index = op.Mod(self.cells, op.Shape(self.mask, start=1))
        else:
            index = self._at_cells(index, ())
        return self._typed(op.Gather(table, index), lookup.outputs[0])

    def _probed(self, value: ir.Value, channels: tuple[int, ...]) -> _Probed | None:
        """None if `value` follows an input of which the probes hold too few values to tell."""
        probe, inputs = self.probe, self.probe.inputs
        if isinstance(inputs, Text) and ancestors([value]) & {inputs.positions, *inputs.others}:
            return None
        run = compile_part(probe.graph, [value])
        batches = []
        for feeds in probe.batches(probe.max_length):
            attended, computed = probe.attended(feeds), probe.computed(feeds)
            rows, columns = computed.nonzero()
            values = np.broadcast_to(run(feeds)[0], (*computed.shape, *channels))[computed]
            batches.append((values, columns, columns - attended.argmax(axis=1)[rows]))
        return _Probed(*map(np.concatenate, zip(*batches, strict=True)))

    def _at_cells(self, value: ir.Value, channels: tuple[int, ...]) -> ir.Value:
        op = self.op
        if dims(value) != (self.probe.batch, self.probe.length, *channels):
            shape = op.Shape(self.mask)
            value = op.Expand(value, op.Concat(shape, [1], axis=0) if channels else shape)
        return op.Gather(op.Reshape(value, [-1, *channels]), self.cells)

    def _typed(self, packed: ir.Value, like: ir.Value) -> ir.Value:
        tokens = self.probe.batch * self.probe.length
        packed.type, packed.shape = like.type, ir.Shape([tokens, dims(like)[-1]])
        return packed
