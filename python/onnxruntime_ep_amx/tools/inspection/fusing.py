"""What amx.InferenceSession makes of a graph that is not fused yet."""

from pathlib import Path

from onnxruntime_ep_amx.dropin.entries import fused_graph
from onnxruntime_ep_amx.dropin.original import Original
from onnxruntime_ep_amx.messages import AmxError
from onnxruntime_ep_amx.terminal import printable


def print_fusing(file: Path) -> None:
    original = Original(file)
    if original.outline.is_fused:
        return
    try:
        verdict = f"fuses this graph into {fused_graph(original, str(file))}"
    except AmxError as refusal:
        verdict = f"does not fuse this graph: {refusal}"
    print(f"\namx.InferenceSession {printable(verdict)}")
