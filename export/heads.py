"""What a graph does with its final hidden states."""

from dataclasses import dataclass

from onnxruntime_ep_amx.export.describing.chain import Readout


@dataclass(frozen=True)
class Head:
    task: str
    names: tuple[str, ...] = ()
    tokens: dict[str, str] | None = None
    pad_id: int | None = None  # A token that is never pooled.
    token_ids: tuple[int, ...] = ()  # The rows of a causal model's head that `tokens` spell.
    whole_vocabulary: bool = False  # All of that head: to generate, or for longer labels.
    readout: Readout | None = None  # Of an embedder, or a cross-encoder that is built like one.
