"""How many times as fast as the fastest peer we aim to be."""

from bench import machine
from bench.models import SHAPES
from bench.workloads import QUESTIONS
from onnxruntime_ep_amx.running.runtime import available_isas

# One text, by kind of CPU. Zen 4 and later multiply bf16 as fast as we multiply int16.
_DECODER = {"zen": 1.4, "vnni": 2.2, "no-vnni": 1.8, "amx": 1.5}
_ENCODER = {"zen": 1.25, "vnni": 1.9, "no-vnni": 1.6, "amx": 1.3}
_DECODER_WHEN_MEMORY_BOUND = 1.1
_PADDED_QUESTIONS = 2.5
INT8 = 1.0  # Over the peers' int8, and with a smaller error.

_KINDS = {
    "amx": "amx",
    "avx512": "vnni",
    "avxvnni": "vnni",
    "avx512bw": "no-vnni",
    "avx2": "no-vnni",
}


def cpu_kind(back_end: str) -> str:
    """The key to this CPU's targets. Arm has none, nor has a back end forced below the best."""
    if back_end != available_isas()[0]:
        return "other"
    return "zen" if back_end == "avx512" and machine.is_amd() else _KINDS.get(back_end, "other")


def target(kind: str, model: str, workload: str) -> float | None:
    """Over the 16- and 32-bit peers, given the same call as we are."""
    if workload == QUESTIONS:
        return _PADDED_QUESTIONS if kind in _ENCODER else None
    if not workload.isdigit():
        return None
    if model not in SHAPES:
        return _ENCODER.get(kind)
    return _DECODER_WHEN_MEMORY_BOUND if (kind, workload) == ("amx", "32") else _DECODER.get(kind)
