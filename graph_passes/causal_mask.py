"""Recognising the attention mask by what it lets each token see."""

import numpy as np
import onnx_ir as ir

from .constants import Array
from .probing import Probe, compile_part
from .rewriting import NotFusable, ancestors

# A mask grows with the square of the length. This is just past the commonest sliding window.
LONGEST_PROBE = 4100
# Added to a score, this leaves a key no weight in float32. Exporters use it or something lower.
HIDDEN = -1e4


def check_causal_mask(probe: Probe, mask: ir.Value | None, is_causal: bool) -> None:
    """Raise unless a token sees just itself and the attended tokens before it."""
    if mask is None:
        raise NotFusable("its attention has no mask, so padding would change its results")
    if not probe.is_weight_free(mask):
        raise NotFusable("its attention mask depends on the weights", mask)
    run = compile_part(probe.graph, [mask])
    for feeds in probe.inputs.probe_batches(min(probe.max_length, LONGEST_PROBE)):
        if fault := _fault(run(feeds)[0], feeds[probe.inputs.mask] != 0, is_causal):
            raise NotFusable(f"its attention {fault}", mask)

    # What changes past the longest probe needs a constant that says where.
    for value in ancestors([mask]):
        tensor = value.const_value
        if tensor is None:
            continue
        sizes = [*tensor.shape.numpy()]
        if tensor.size == 1 and tensor.dtype.is_integer():
            sizes.append(abs(tensor.numpy().item()))
        for size in sizes:
            if LONGEST_PROBE - 1 <= size < probe.max_length and size != probe.inputs.pad_id:
                raise NotFusable(f"its attention may have a sliding window of {size} tokens", mask)


def _fault(mask: Array, attended: Array, is_causal: bool) -> str | None:
    batch, length = attended.shape
    seen = mask if mask.dtype == bool else mask == 0
    hidden = ~seen if mask.dtype == bool else mask <= HIDDEN
    causal = np.tri(length, dtype=bool)
    rows, _, *square = (1, 1, 1, 1, *mask.shape)[-4:]
    if rows not in (1, batch) or not {*square} <= {1, length}:
        return f"mask has shape {mask.shape} for {batch} rows of {length} tokens"
    if is_causal:
        seen, hidden = seen & causal, hidden | ~causal
    keys, queries = attended[:, None, None, :], attended[:, None, :, None]
    if (queries & ~seen & ~hidden).any():
        return "adds a bias to its scores"
    if (queries & seen & ~causal).any():
        return "is not causal: tokens see those after them"
    if (queries & seen & ~keys).any():
        return "sees padding"
    if (missed := queries & keys & causal & hidden).any():
        first = missed.reshape(-1, length, length).any(axis=(0, 2)).argmax()
        return f"hides earlier tokens from position {first} on, as a sliding window does"
    return None
