"""Attention's scores, taken apart into the terms that they are a sum of."""

import dataclasses
import math
from typing import NamedTuple

import onnx_ir as ir

from ..constants import dims
from ..probing import Probe
from ..rewriting import NotFusable, made_by, operand
from .movement import RESHAPES

# Added to a score, this leaves a key no weight in float32. Exporters use -10,000 or something
# lower, and a bias may come on top.
HIDDEN = -9e3


class Grid(NamedTuple):
    """A side value that broadcasts to [batch, heads, queries, keys]."""

    value: ir.Value
    flat: bool  # Whether batch and heads are one axis.
    transposed: bool = False


class Condition(NamedTuple):
    """A key is seen only where `grid` has this `truth` value. Elsewhere its score is `fill`."""

    truth: bool
    grid: Grid
    fill: float = -math.inf


class Lookup(NamedTuple):
    """For each pair of tokens, one of them times the row of `table` that `rows` names."""

    factor: float
    tokens: ir.Value
    table: ir.Value
    rows: Grid
    tokens_first: bool  # tokens @ table, or else table @ tokens.
    of_queries: bool


@dataclasses.dataclass
class Scores:
    probe: Probe
    products: list[tuple[float, ir.Node]] = dataclasses.field(default_factory=list)
    lookups: list[Lookup] = dataclasses.field(default_factory=list)
    added: list[tuple[float, Grid]] = dataclasses.field(default_factory=list)
    conditions: list[Condition] = dataclasses.field(default_factory=list)

    def add(self, value: ir.Value, factor: float = 1.0, flat: bool = False) -> None:
        probe = self.probe
        if not probe.is_hidden_state(value):
            if probe.constant(value) != 0:
                self.added.append((factor, Grid(value, flat)))
            return None
        value, scale = probe.unscaled(value)
        factor, node = factor * scale, value.producer()
        assert node is not None
        if node.op_type in RESHAPES and dims(operand(node))[-1] == probe.length:
            return self.add(operand(node), factor)

        shape = dims(value)
        flat, square = len(shape) == 3, shape[-2:] == (probe.length,) * 2
        states = [x for x in node.inputs if x and probe.is_hidden_state(x)]
        if square and len(shape) in (3, 4):
            if node.op_type == "MatMul":
                return self.products.append((factor, node))
            if lookup := self._lookup(value, factor):
                return self.lookups.append(lookup)
            broadcasts = any(dims(x) != shape for x in states)
            if node.op_type == "Add" and not broadcasts:
                self.add(operand(node, 0), factor, flat)
                return self.add(operand(node, 1), factor, flat)
            if node.op_type == "Where" and len(states) == 1 and not broadcasts:
                kept = states[0] is operand(node, 1)
                fill = factor * (probe.constant(operand(node, 2 if kept else 1)) or 0)
                if fill <= HIDDEN:
                    self.conditions.append(Condition(kept, Grid(operand(node), flat), fill))
                    return self.add(states[0], factor)
        raise NotFusable(f"its attention scores pass through a {node.op_type}", value)

    def _lookup(self, value: ir.Value, factor: float) -> Lookup | None:
        probe, rank = self.probe, len(dims(value))
        transpose = made_by(value, "Transpose")
        swap = [*range(rank - 2), rank - 1, rank - 2]
        if transpose and list(transpose.attributes.get_ints("perm", [])) != swap:
            return None
        gather = made_by(operand(transpose) if transpose else value, "GatherElements")
        if not gather or probe.is_hidden_state(index := operand(gather, 1)):
            return None
        data, scale = probe.unscaled(operand(gather))
        axis = gather.attributes.get_int("axis", 0) % rank - rank
        if not (product := made_by(data, "MatMul")) or axis < -2:
            return None
        tokens_first = axis == -1
        tokens, table = operand(product, not tokens_first), operand(product, tokens_first)
        if probe.is_hidden_state(table) or not probe.is_hidden_state(tokens):
            return None
        grid = Grid(index, rank == 3, bool(transpose))
        of_queries = tokens_first != bool(transpose)
        return Lookup(factor * scale, tokens, table, grid, tokens_first, of_queries)
