"""Which input of a graph is which, and batches to try it on."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from .constants import Array, dims, is_transposed, is_weight, scalar, stored
from .rewriting import NotFusable, ancestors, made_by, nodes_of, operand

Feeds = dict[ir.Value, Array]

ATTENDED = ("1", "P")  # In the spelling of `Text.feeds`.


@dataclasses.dataclass(frozen=True)
class Text:
    ids: ir.Value
    mask: ir.Value | None  # SigLIP has none, and attends to its padding.
    positions: ir.Value | None
    # Token types, a mask for pooling and the like, each with the number of values that it takes.
    others: dict[ir.Value, int]
    embedding: ir.Node
    vocab_size: int
    pad_id: int | None

    @property
    def main(self) -> ir.Value:
        return self.ids

    @property
    def first_state(self) -> ir.Value:
        return self.embedding.outputs[0]

    def feeds(self, *rows: str) -> Feeds:
        """A batch of seeded random ids.

        In a row, 1 is a token and 0 is padding. P is an attended token that has the pad id, and M
        is padding that has another.
        """
        kinds = np.array([list(row) for row in rows])
        mask = np.isin(kinds, ATTENDED)
        pad = self.pad_id or 0
        random = np.random.default_rng(list(rows[0].encode()))
        steps = random.integers(1, self.vocab_size, kinds.shape)
        feeds: Feeds = {self.ids: (pad + steps * np.isin(kinds, ("1", "M"))) % self.vocab_size}
        if self.mask:
            feeds[self.mask] = mask
        if self.positions:
            # Uneven steps, which a graph that ignored this input could not follow.
            feeds[self.positions] = np.cumsum(mask * (1 + steps % 2), axis=1)
        for value, count in self.others.items():
            drawn = random.integers(count, size=kinds.shape) * mask
            # A mask for pooling must leave something to pool.
            feeds[value] = np.where(drawn.any(axis=1, keepdims=True), drawn, mask * (count - 1))
        return {value: _typed(array, value) for value, array in feeds.items()}


@dataclasses.dataclass(frozen=True)
class Image:
    pixels: ir.Value
    size: tuple[int, ...]  # Channels, height and width.

    @property
    def main(self) -> ir.Value:
        return self.pixels

    first_state = main

    def feeds(self, *rows: str) -> Feeds:
        """One image of seeded noise for each row, whatever that spells."""
        random = np.random.default_rng(list(rows[0].encode()))
        return {self.pixels: _typed(random.standard_normal((len(rows), *self.size)), self.pixels)}


Inputs = Text | Image


def takes_one_row(inputs: Inputs) -> bool:
    assert inputs.main.shape is not None
    return inputs.main.shape.is_static(0)


def find_inputs(graph: ir.Graph) -> Inputs:
    """Names are a hint only: the probes confirm what each input does."""
    is_image = len(graph.inputs) == 1 and len(graph.inputs[0].shape or ()) == 4
    inputs = _image(graph) if is_image else _text(graph)
    shape = inputs.main.shape or ir.Shape([])
    fixed_length = not is_image and (len(shape) != 2 or shape.is_static(1))
    if fixed_length or (shape.is_static(0) and shape[0] != 1):
        raise NotFusable(
            f"`{inputs.main.name}` has shape {shape}: export it with dynamic batch and length"
        )
    return inputs


def lookups(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that read rows of an embedding table."""
    return [node for node in nodes_of(graph, "Gather") if is_lookup(node)]


def is_lookup(node: ir.Node) -> bool:
    by_rows = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
    return by_rows and is_weight(operand(node), rank=2)


def table_rows(lookup: ir.Node) -> int:
    table = stored(operand(lookup))
    assert table is not None
    return table.shape.numpy()[is_transposed(operand(lookup))]


def _text(graph: ir.Graph) -> Text:
    looked_up = {value: node for node in lookups(graph) if (value := _input_behind(node))}
    positions = next((value for value in graph.inputs if "position" in str(value.name)), None)
    candidates = [value for value in looked_up if value is not positions]
    if not candidates:
        raise NotFusable("it looks its inputs up in 0 embedding tables, and takes no image")
    ids = max(candidates, key=lambda value: table_rows(looked_up[value]))

    rest = [value for value in graph.inputs if value not in (ids, positions)]
    masks = [value for value in rest if value not in looked_up]
    if any(value.shape is not None and len(value.shape) != 2 for value in rest):
        names = ", ".join(str(value.name) for value in graph.inputs[:5])
        raise NotFusable(
            f"its inputs are {names}{', ...' * (len(graph.inputs) > 5)}: export it with input_ids, "
            "attention_mask and others of their shape, without a key-value cache"
        )
    mask = max(
        masks, key=lambda value: [word in str(value.name) for word in ("att", "mask")], default=None
    )
    others = {v: table_rows(looked_up[v]) if v in looked_up else 2 for v in rest if v is not mask}
    embedding = looked_up[ids]
    vocab_size = table_rows(embedding)
    return Text(ids, mask, positions, others, embedding, vocab_size, _compared_id(ids, vocab_size))


def _input_behind(lookup: ir.Node) -> ir.Value | None:
    index = operand(lookup, 1)
    while node := made_by(index, "Cast") or made_by(index, "Reshape"):
        index = operand(node)
    return index if index.is_graph_input() else None


def _compared_id(ids: ir.Value, vocab_size: int) -> int | None:
    for node in ids.consumers():
        if node.op_type == "Equal":
            for number in (scalar(operand(node, 0)), scalar(operand(node, 1))):
                if number is not None and 0 <= number < vocab_size:
                    return int(number)
    return None


def _image(graph: ir.Graph) -> Image:
    (pixels,) = graph.inputs
    assert pixels.shape is not None
    if all(pixels.shape.is_static(axis) for axis in (1, 2, 3)):
        return Image(pixels, ir.Shape(pixels.shape[1:]).numpy())
    # Optimum declares any size, though the position embeddings fit just one.
    kernels = [
        stored(operand(node, 1))
        for node in nodes_of(graph, "Conv")
        if pixels in ancestors([operand(node)])
    ]
    counts = [dims(v)[1] for v in graph.initializers.values() if is_weight(v, rank=3)]
    counts += map(table_rows, lookups(graph))
    if not kernels or kernels[0] is None or not counts or nodes_of(graph, "Resize"):
        raise NotFusable(f"`{pixels.name}` has shape {pixels.shape}: export it with one image size")
    _, channels, *patch = kernels[0].shape.numpy()
    return Image(pixels, (channels, *(side * math.isqrt(max(counts)) for side in patch)))


def _typed(array: Array, value: ir.Value) -> Array:
    return array.astype((value.dtype or ir.DataType.INT64).numpy())
