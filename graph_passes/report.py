"""What the passes made of a graph, for the user to read."""

import dataclasses
from collections import Counter

import numpy as np
import onnx_ir as ir

from .constants import reader
from .inputs import is_lookup
from .operators import RECURRENT, optional, required
from .rewriting import DOMAIN, ancestors, made_by, nodes_of, operand
from .weight_packing import wider_layers, wider_mixers


@dataclasses.dataclass(frozen=True)
class Report:
    nodes_before: int
    fused: Counter[str]
    left: Counter[str]
    notes: tuple[str, ...]  # Why something stayed unfused.
    weights: str
    layers: int
    takes_text: bool
    causal: bool
    max_length: int
    pooling: tuple[str, ...]  # Any of first, last, last_not_pad and sum.
    shows_padding: bool  # Whether its outputs hold results for places that are not attended.
    pads_at_the_end: bool  # Whether it refuses padding before a row's first token.
    pad_id: int | None
    rope_theta: float | None
    pooled_last_layer: bool

    def __str__(self) -> str:
        exceptions = []
        if wider := wider_layers(self.weights, self.layers):
            noun = "layers" if len(wider) > 1 else "layer"
            exceptions.append(f"{noun} {', '.join(map(str, wider))} as {wider[self.layers - 1]}")
        if self.fused.keys() & RECURRENT and (early := wider_mixers(self.weights, self.layers)):
            exceptions.append(f"the mixers' inputs before layer {early} as bf16")
        exception = f" ({'; '.join(exceptions)})" if exceptions else ""
        lines = [
            f"Fused {self.nodes_before:,} nodes into {_listed(self.fused)}.",
            f"Weights are packed as {self.weights}{exception}, and padding is removed.",
        ]
        if self.pooled_last_layer:
            lines[1] += " The last layer runs for the pooled tokens only."
        if self.left:
            lines.append(
                f"Left to ONNX Runtime, as no fused operator computes them: {_listed(self.left)}."
            )
        return "\n".join(lines)


def leftovers(graph: ir.Graph) -> list[ir.Node]:
    """Standard nodes, but for those that any fused graph has: its embeddings, picks and casts."""
    # DeBERTa multiplies its embeddings by the mask after their norm.
    before_layers = ("CheckVersion", "PackTokens", "RotaryTable", "LayerNorm")
    first = next(node for node in graph if node.domain and node.op_type not in before_layers)
    embeddings = ancestors([required(first, "x")])
    takes_text = any(is_lookup(node) for value in embeddings if (node := value.producer()))

    def belongs(node: ir.Node) -> bool:
        if takes_text and node.outputs[0] in embeddings:
            return True
        if node.op_type == "Cast":
            return any(user.domain == DOMAIN for user in node.successors())
        return node.op_type == "Gather" and bool(made_by(operand(node, 1), "PackTokens", DOMAIN))

    return [node for node in graph if node.domain != DOMAIN and not belongs(node)]


def has_pooled_last_layer(graph: ir.Graph) -> bool:
    mixed = (node.outputs[0] for node in nodes_of(graph, *RECURRENT, domain=DOMAIN))
    if any(user.op_type == "Gather" for value in mixed for user in value.consumers()):
        return True
    return any(optional(n, "query_rows") for n in nodes_of(graph, "Attention", domain=DOMAIN))


def rope_theta(graph: ir.Graph) -> float | None:
    """Read off the highest frequencies, which RoPE scaling leaves alone or scales alike."""
    tables = nodes_of(graph, "RotaryTable", domain=DOMAIN)
    if len(tables) != 1:
        return None
    # Those of a head that is rotated only in part end in zeros.
    frequencies = np.trim_zeros(reader(required(tables[0], "frequencies"))(), "b")
    # The power below magnifies the error of a table that was rounded to 16 bits.
    is_rounded = not (frequencies.view(np.uint32) % 2**13).any()
    step = max(1, len(frequencies) // 4) if is_rounded else 1
    if step >= len(frequencies) or not 0 < frequencies[step] < frequencies[0]:
        return None
    return float(np.float64(frequencies[0] / frequencies[step]) ** (len(frequencies) / step))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op_type}" for op_type, count in counts.items())
