"""Which input of a graph is which, and batches to try it on."""

import dataclasses

import numpy as np
import onnx_ir as ir

from .constants import Array, is_weight, scalar, stored
from .rewriting import NotFusable, ancestors, operand

Feeds = dict[ir.Value, Array]

# 1 is a token, 0 is padding, and P is an attended token that has the pad id.
PROBE_ROWS = (
    "1111111111111",
    "1111111100000",
    "0000111111111",
    "0011111111000",
    "1110011111111",
    "1111P1111P111",
    "11111111111PP",
    "1000000000000",
)


@dataclasses.dataclass(frozen=True)
class Inputs:
    ids: ir.Value
    mask: ir.Value
    positions: ir.Value | None
    embedding: ir.Node
    vocab_size: int
    pad_id: int | None
    one_row_only: bool

    def feeds(self, *rows: str) -> Feeds:
        """A batch of seeded random ids, its rows spelled as in PROBE_ROWS."""
        kinds = np.array([list(row) for row in rows])
        mask = kinds != "0"
        pad = self.pad_id or 0
        others = np.random.default_rng(list(rows[0].encode())).integers(
            1, self.vocab_size, kinds.shape
        )
        feeds = {self.ids: np.where(kinds == "1", (pad + others) % self.vocab_size, pad)}
        feeds[self.mask] = mask
        if self.positions:
            # Uneven steps, which a graph that ignored this input could not follow.
            feeds[self.positions] = np.cumsum(mask * (1 + others % 2), axis=1)
        return {
            value: array.astype((value.dtype or ir.DataType.INT64).numpy())
            for value, array in feeds.items()
        }

    def probe_batches(self, long: int) -> list[Feeds]:
        """Every kind of padding, and one row of `long` tokens."""
        groups = [(row,) for row in PROBE_ROWS] if self.one_row_only else [PROBE_ROWS]
        return [self.feeds(*rows) for rows in [*groups, ("1" * long,)]]


def find_inputs(graph: ir.Graph) -> Inputs:
    """Names are a hint only: the probes confirm what each input does."""
    lookups = [node for node in graph if _looks_up_input(node)]
    if len(lookups) != 1:
        raise NotFusable(
            f"it looks its inputs up in {len(lookups)} embedding tables, and a Qwen3, Qwen2 or "
            "Llama model has one"
        )
    (embedding,) = lookups
    (ids,) = ancestors([operand(embedding, 1)]) & set(graph.inputs)
    table = stored(operand(embedding))
    assert table is not None

    others = [value for value in graph.inputs if value is not ids]
    positions = next((value for value in others if "position" in str(value.name)), None)
    masks = [value for value in others if value is not positions]
    if len(masks) != 1:
        names = ", ".join(str(value.name) for value in graph.inputs[:5])
        raise NotFusable(
            f"its inputs are {names}{', ...' * (len(graph.inputs) > 5)}: export it with "
            "input_ids, attention_mask and at most position_ids, without a key-value cache"
        )
    shape = ids.shape or ir.Shape([])
    if len(shape) != 2 or shape.is_static(1) or (shape.is_static(0) and shape[0] != 1):
        raise NotFusable(f"`{ids.name}` has shape {shape}: export it with dynamic batch and length")
    vocab_size = table.shape.numpy()[0]
    pad_id = _compared_id(ids, vocab_size)
    return Inputs(ids, masks[0], positions, embedding, vocab_size, pad_id, shape.is_static(0))


def _looks_up_input(node: ir.Node) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    index = operand(node, 1)
    if (cast := index.producer()) and cast.op_type == "Cast":
        index = operand(cast)
    return is_weight(operand(node), rank=2) and index.is_graph_input()


def _compared_id(ids: ir.Value, vocab_size: int) -> int | None:
    for node in ids.consumers():
        if node.op_type == "Equal":
            for number in (scalar(operand(node, 0)), scalar(operand(node, 1))):
                if number is not None and 0 <= number < vocab_size:
                    return int(number)
    return None
