"""What the passes made of a graph, for the user to read."""

import dataclasses
from collections import Counter

import numpy as np
import onnx_ir as ir

from .constants import reader
from .rewriting import DOMAIN, made_by, operand
from .weight_packing import exact_layers


@dataclasses.dataclass(frozen=True)
class Report:
    nodes_before: int
    fused: Counter[str]
    left: Counter[str]
    weights: str
    rope_theta: float | None
    pooled_last_layer: bool

    def __str__(self) -> str:
        exact = exact_layers(self.fused["GatedMlp"]) if self.weights != "bf16" else []
        exception = f" (layers {', '.join(map(str, exact))} as bf16)" if exact else ""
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


def summarise(graph: ir.Graph, nodes_before: int, weights: str) -> Report:
    ours = [node for node in graph if node.domain == DOMAIN]
    return Report(
        nodes_before,
        fused=Counter(node.op_type for node in ours),
        left=Counter(node.op_type for node in leftovers(graph)),
        weights=weights,
        rope_theta=_theta(next(node for node in ours if node.op_type == "RotaryTable")),
        pooled_last_layer=any(n.op_type == "Attention" and len(n.inputs) > 3 for n in ours),
    )


def leftovers(graph: ir.Graph) -> list[ir.Node]:
    """Standard nodes, but for those that belong to a fused graph: its lookups and casts."""

    def belongs(node: ir.Node) -> bool:
        if node.op_type == "Cast":
            return any(user.domain == DOMAIN for user in node.successors())
        return node.op_type == "Gather" and bool(made_by(operand(node, 1), "PackTokens"))

    return [node for node in graph if node.domain != DOMAIN and not belongs(node)]


def _theta(table: ir.Node) -> float | None:
    """Read off the highest frequencies, which RoPE scaling leaves alone or scales alike."""
    frequencies = reader(operand(table, 1))()
    # The power below magnifies the error of a table that was rounded to 16 bits.
    is_rounded = not (frequencies.view(np.uint32) % 2**13).any()
    step = max(1, len(frequencies) // 4) if is_rounded else 1
    if step >= len(frequencies) or not 0 < frequencies[step] < frequencies[0]:
        return None
    return float(np.float64(frequencies[0] / frequencies[step]) ** (len(frequencies) / step))


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {op_type}" for op_type, count in counts.items())
